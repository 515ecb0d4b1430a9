"""One protocol each. Front ends translate, and decide nothing."""
