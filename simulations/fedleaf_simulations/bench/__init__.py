"""`fedleaf bench`: our recipes against what a competent user would run on stock Flower, in processor time."""
