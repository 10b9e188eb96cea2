from bitlathe.core.report.palette import heat_colour


def test_an_error_past_the_scale_takes_the_colour_of_its_end():
    colours = {"heat_low": "#000000", "heat_middle": "#808080", "heat_high": "#ffffff"}
    assert [heat_colour(colours, share) for share in (-2, 0.5, 3)] == ["#000000", "#808080", "#ffffff"]
