import pytest

from gramsld_ray.errors import GramsldError

EXPECTED = {"a.jpg": [("cup", 10, 20, 40, 35)]}


def format_element(tag, **children):
    return f"<{tag}>{''.join(f'<{name}>{value}</{name}>' for name, value in children.items())}</{tag}>"


def make_files(*objects, header=""):
    body = "".join(f"<object><name>cup</name>{content}</object>" for content in objects)
    return {"a.xml": f"<annotation>{header}{body}</annotation>"}


BNDBOX = format_element("bndbox", xmin=10, ymin=20, xmax=40, ymax=35)
SHAPES = {
    "roLabelImg": format_element("robndbox", cx=25, cy=27.5, w=15, h=30, angle=4.712389),
    "numbered polygon": format_element("polygon", x1=10, y1=30, x2=25, y2=20, x3=40, y3=35),
    "quadrilateral": format_element("bndbox", x0=10, y0=30, x1=25, y1=20, x2=40, y2=30, x3=25, y3=35),
    "DIOR": format_element("robndbox", x_left_top=10, y_left_top=20, x_right_bottom=40, y_right_bottom=35),
    "FAIR1M": "<points><point>10,30</point><point>25.0,20</point><point>40,35</point></points>",
    "LabelMe mask": f"<segm>{BNDBOX.replace('bndbox', 'box')}<mask>a_mask_0.png</mask></segm>",
    "polygon beside box": format_element("polygon", x1=11, y1=21, x2=12, y2=22) + BNDBOX,
    "empty box beside polygon": "<bndbox/>" + format_element("polygon", x1=10, y1=20, x2=40, y2=35),
}


@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
def test_collect_voc_reads_shape_dialects(read_export, shape):
    assert read_export(make_files(shape)).boxes == EXPECTED


@pytest.mark.parametrize("placeholder", ["Unspecified", "unknown", "None", "N/A", " ", "0.0", "False"])
def test_collect_voc_treats_placeholders_as_unset(read_export, placeholder):
    size = format_element("size", width="Unspecified", height="Unspecified")
    assert read_export(make_files(f"<difficult>{placeholder}</difficult>{BNDBOX}", header=size)).boxes == EXPECTED


def test_collect_voc_does_not_read_unknown_dialect_as_empty_image(read_export):
    with pytest.raises(GramsldError, match="unsupported XML dialect"):
        read_export({"a.xml": f"<annotation><item><name>cup</name>{BNDBOX}</item></annotation>"})


def test_collect_voc_reads_every_box_of_an_object(read_export):
    assert [box[1] for box in read_export(make_files(BNDBOX + BNDBOX.replace("10", "30"))).boxes["a.jpg"]] == [10, 30]


def test_collect_voc_reads_labelme_size_parts_and_deletions(read_export):
    files = make_files(
        f"<id>0</id><parts><hasparts>1</hasparts></parts>{format_element('polygon', x1=20, y1=40, x2=30, y2=50)}",
        f"<id>1</id><parts><ispartof>0</ispartof></parts>{format_element('polygon', x1=70, y1=60, x2=80, y2=70)}",
        "<deleted>1</deleted>",
        header=format_element("imagesize", nrows=120, ncols=200),
    )
    assert read_export(files).boxes == EXPECTED


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (format_element("robndbox", cx=25, cy=27, w=15, h=30, angle=90), "`angle` should be in radians"),
        (format_element("polygon", x1=10, y1=20, x2=40), "`y2` is missing"),
        (format_element("circle", radius=3), "other shape elements are unsupported"),
        (f"<difficult>perhaps</difficult>{BNDBOX}", "`difficult` should be a valid boolean"),
    ],
)
def test_collect_voc_rejects_invalid_objects(read_export, content, message):
    with pytest.raises(GramsldError, match=f"a.xml, <object> 1.*{message}"):
        read_export(make_files(content))
