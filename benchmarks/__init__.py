"""Measurements. Speed is only ever a ratio of short runs that alternate, since machines drift."""
