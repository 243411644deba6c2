"""The ops as functions of arrays. Import them from `tensorop_cli`."""
