import sys

from jaxfill import app
from jaxfill.experiments import audit

app.run("jaxfill run audit", audit, sys.argv[1:])
