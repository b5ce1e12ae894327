"""A classifier over HTTP. `app` has the routes, `uploads` reads a request, and `service` does the work."""

from importlib.util import find_spec

from corewise._errors import CorewiseError

if find_spec("python_multipart") is None:
    raise CorewiseError(
        "Uploads need python-multipart. Run `pip install '.[vision]'` in a clone of corewise."
    )
