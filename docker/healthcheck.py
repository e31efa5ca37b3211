"""Exits with 0 if the server in this container is ready.

It reads the server's environment variables, and cannot see its command-line flags.
"""

import http.client
import os
import ssl
import sys

port = int(os.environ.get("OPSERVE_HTTP_PORT") or 8000)
connection = http.client.HTTPConnection("127.0.0.1", port, timeout=4)
if os.environ.get("OPSERVE_SSL_CERTFILE"):
    unverified = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # The certificate is for the server's public name.
    unverified.check_hostname = False
    unverified.verify_mode = ssl.CERT_NONE
    connection = http.client.HTTPSConnection("127.0.0.1", port, timeout=4, context=unverified)
connection.request("GET", "/v2/health/ready")
is_ready = connection.getresponse().status == 200
sys.exit(0 if is_ready else 1)
