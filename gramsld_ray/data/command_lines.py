"""Paths for commands that a user can paste."""


def join_path(path_or_uri: str, relative_path: str) -> str:
    """Append `relative_path` to a path, or to a URI's path before its query."""
    path, separator, query = path_or_uri.partition("?") if "://" in path_or_uri else (path_or_uri, "", "")
    return f"{path.rstrip('/')}/{relative_path}{separator}{query}"
