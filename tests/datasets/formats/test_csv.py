import csv
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gramsld_ray.data.messages import WarningCollector
from gramsld_ray.datasets.formats.csv_layout import find_layout
from gramsld_ray.datasets.formats.csv_table import parse_csv
from gramsld_ray.errors import GramsldError

HEADER = "file,class,xmin,ymin,xmax,ymax\n"
TABLES = {
    "plain": HEADER + "a.jpg,cup,10.5,21,40,36",
    "TensorFlow": "filename,width,height,class,xmin,ymin,xmax,ymax\na.jpg,200,120,cup,21,42,80,72",
    "box size beside corners": "image,label,x1,y1,x2,y2,width,height\na.jpg,cup,10.5,21,40,36,29.5,15",
    "zero-based corners": "image,label,x0,y0,x1,y1\na.jpg,cup,10.5,21,40,36",
    "pandas index": ",name,class_id,label,left,top,right,bottom\n0,a.jpg,3,cup,10.5,21,40,36",
    "makesense": "label_name,bbox_x,bbox_y,bbox_width,bbox_height,image_name,image_width,image_height\n"
    "cup,21,42,59,30,a.jpg,200,120",
    "centre": "image,class,x_center,y_center,w,h\na.jpg,cup,25.25,28.5,29.5,15",
    "Open Images": "ImageID,LabelName,Confidence,XMin,XMax,YMin,YMax,IsGroupOf\na,cup,1,0.105,0.4,0.35,0.6,0",
    "decimal comma": "sep=;\r\nFile Name;Class;X Min (px);Y Min (px);X Max (px);Y Max (px)\r\na.jpg;cup;10,5;21;40;36",
    "title and blank rows": f"Cups,,,,,\n,,,,,\n{HEADER}\n a.jpg , cup, 10.5, 21, 40, 36,\n,,,,,\n{HEADER}",
    "RetinaNet": "a.jpg,10.5,21,40,36,cup",
    "no header": "cup\ta.jpg\t10.5\t21\t40\t36",
}


@pytest.mark.parametrize("text", TABLES.values(), ids=TABLES)
def test_parse_csv_reads_layouts(read_export, text):
    assert read_export({"boxes.csv": text}).boxes == {"a.jpg": [("cup", 10.5, 21, 40, 36)]}


@pytest.mark.parametrize(("name", "encoding"), [("x.csv", "utf-8-sig"), ("x.tsv", "utf-8"), ("x.txt", "utf-16")])
def test_parse_csv_reads_spreadsheet_encodings(read_export, name, encoding):
    content = f"{HEADER}a.jpg,café,10,20,40,35\n".replace(",", "\t").replace("\n", "\r\n").encode(encoding)
    assert read_export({name: content}, name).boxes == {"a.jpg": [("café", 10, 20, 40, 35)]}


@given(st.permutations(range(6)), st.sampled_from(",;\t| "), st.text('ab ,;|"é', min_size=1).map("c{}p".format))
def test_parse_csv_accepts_any_column_order_and_separator(order, separator, label):
    stream = io.StringIO()
    rows = [HEADER.strip().split(","), ["a b.jpg", label, 10, 20, 40, 35]]
    csv.writer(stream, delimiter=separator).writerows([[row[index] for index in order] for row in rows])
    raw = parse_csv(stream.getvalue(), find_layout(stream.getvalue(), "x.csv"), "x.csv", WarningCollector())
    assert (raw.classes, raw.images[0].name, raw.images[0].boxes.xyxy.tolist()) == (
        [label],
        "a b.jpg",
        [[10, 20, 40, 35]],
    )


def test_parse_csv_reads_empty_images_and_flags(read_export):
    text = "file,class,xmin,ymin,xmax,ymax,difficult\na.jpg,cup,1,2,3,4,1\nb.jpg,,,,,\na.jpg,cup,5,6,7,8,"
    expected = {"a.jpg": [("ignore", 1, 2, 3, 4), ("cup", 5, 6, 7, 8)], "b.jpg": []}
    assert read_export({"x.csv": text}, empty="empty").boxes == expected


def test_parse_csv_finds_images_in_the_directory_of_each_table(read_export):
    files = {f"{split}/x.csv": f"{HEADER}1.jpg,{split},1,2,3,4" for split in ("test", "train")}
    boxes = read_export(files, image_names=["test/1.jpg", "train/1.jpg"]).boxes
    assert boxes == {f"{split}/1.jpg": [(split, 1, 2, 3, 4)] for split in ("test", "train")}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (HEADER + "a.jpg,cup,1,2,3,", "line 2: `ymax` is blank"),
        (HEADER + "a.jpg,,1,2,3,4", "line 2: `class` is blank"),
        (HEADER + "a.jpg,cup,1,2,3,4\n,cup,1,2,3,4", "line 3 has no file name"),
        (HEADER + "a.jpg,cup,1,2,3,four", "line 2: `ymax` should be a number"),
        (HEADER + "a.jpg,cup,1,5,2,3,4", "line 2 has 7 cells"),
        (HEADER + 'a.jpg,cup,1,2,"1,234",4', "decimal or a thousands separator"),
        ("file,xmin,ymin,xmax,ymax\na.jpg,1,2,3,4", "no column is recognised as class"),
        ("file,class,x,y,w,h\na.jpg,cup,.5,.5,.2,.2", "could be the centre"),
        ("a.jpg,0,1,2,3,4", "name the columns in a header"),
        ("a.jpg,cup,10,20,5,5", "line 1 is not xmin, ymin, xmax, ymax"),
    ],
)
def test_parse_csv_rejects_ambiguous_rows(read_export, text, message):
    with pytest.raises(GramsldError, match=rf"x\.csv.*{message}"):
        read_export({"x.csv": text})
