"""The public contract: frames, options, errors and codecs. No I/O."""
