import base64
import json
from types import SimpleNamespace as Fields
from xml.etree import ElementTree

from fedleaf_common.display import visible
from fedleaf_common.reports import charts

NAME, SHOWN = "a\x1b[2J\x07\u202eb", "a\\u001b[2J\\u0007\\u202eb"


def test_control_characters_are_spelt_out_and_writing_is_left_alone():
    assert visible(NAME) == SHOWN
    assert json.loads(visible(json.dumps(NAME + "\x9b", ensure_ascii=False))) == NAME + "\x9b"
    writing = "\u0644\u06a9\u0647\u200c\u0647\u0627\u200f, C:\\rust\n"
    assert visible(writing) == writing


def test_a_chart_stays_valid_svg_whatever_its_names_hold():
    chart = charts.contest(Fields(rows={NAME: Fields(accuracy=0.5, deviation=0.1, accuracies=[0.5])}))
    svg = ElementTree.fromstring(base64.b64decode(chart.partition(",")[2]))
    assert SHOWN in "".join(svg.itertext())
