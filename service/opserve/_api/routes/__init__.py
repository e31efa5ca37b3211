"""The HTTP routes, by feature."""

from opserve._api.routes import models, ops, records, server, tables, tensors, text

# They are tried in this order, so the busiest come first.
ROUTES = [route for module in (ops, models, records, tables, text, tensors, server) for route in module.router.routes]
