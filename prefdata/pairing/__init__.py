"""From scored replies to pairs."""
