"""From a photo file to upright sRGB pixels."""
