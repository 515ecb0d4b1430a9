"""Text that is damaged keeps its lines, since a label is found by its line's number."""

from despina.core.text import decode


def test_unmarked_utf_16_keeps_its_lines():
    assert decode("cat\r\ndog\r\n".encode("utf-16-le"), "replace").replace("\0", "") == "cat\ndog\n"


def test_a_byte_order_mark_within_a_line_is_dropped():
    assert decode("cat\ndog".encode("utf-8-sig") + "s\nfish".encode("utf-8-sig")) == "cat\ndogs\nfish"
