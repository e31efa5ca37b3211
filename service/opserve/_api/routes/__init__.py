"""The HTTP routes, by feature."""

from opserve._api.routes import models, ops, records, server, status, tables, tensors, text

# They are tried in this order, so the busiest come first.
_MODULES = ops, models, records, tables, text, tensors, server, status
ROUTES = [route for module in _MODULES for route in module.router.routes]
