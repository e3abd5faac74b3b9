"""Thread pool sizes in a worker process."""

import cv2
import torch


def set_thread_count(count: int) -> None:
    """Ray would set one thread for each whole CPU reserved, and OpenCV one for each core of the machine."""
    torch.set_num_threads(count)
    cv2.setNumThreads(1)
