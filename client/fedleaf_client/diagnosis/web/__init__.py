"""The page for the field: served for one model by `fedleaf serve`, or written as an app by `fedleaf app`."""
