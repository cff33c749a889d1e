import pickle

from matplotlib.text import Text

from sysuq_ros.reports.style import create_figure, render_png

INVALID_MATHTEXT = "$x^$"
PNG_SIGNATURE = b"\x89PNG"


def test_figure_draws_dollar_signs_literally():
    figure, (panel,) = create_figure(1, 3)
    panel.barh([INVALID_MATHTEXT], [1], label=INVALID_MATHTEXT)
    panel.set_title(INVALID_MATHTEXT)
    figure.legend()
    assert render_png(figure).startswith(PNG_SIGNATURE)


def test_figure_leaves_mathtext_enabled_globally():
    figure, _ = create_figure(1, 1)
    render_png(figure)
    assert Text().get_parse_math()


def test_figure_survives_pickling():
    figure, _ = create_figure(1, 1)
    assert type(pickle.loads(pickle.dumps(figure))) is type(figure)
