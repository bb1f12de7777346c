"""`python conversion/convert_hf.py --model M --out DIR [--quantize int4]`, the same as `jaxfill convert`."""

import sys

from jaxfill import app
from jaxfill.cli import convert

if __name__ == "__main__":
    app.run("convert_hf.py", convert, sys.argv[1:])
