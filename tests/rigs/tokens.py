"""JWTs as an issuer makes them, and a loopback server for its public keys."""

import contextlib
import http.server
import json
import threading
import time

import jwt
from cryptography.hazmat.primitives.asymmetric import ec, rsa

SECRET = "s" * 64


def token(subject="ann", key=SECRET, algorithm="HS256", kid=None, life=86400, **claims):
    """Some are made when the tests are collected, and must not expire before theirs runs."""
    claims = {"sub": subject, "exp": life and int(time.time()) + life, **claims}
    claims = {name: value for name, value in claims.items() if value is not None}
    return jwt.encode(claims, key, algorithm, headers=kid and {"kid": kid})


class Issuer:
    def __init__(self):
        self.private, self.published, self.fetches, self.status = {}, [], 0, 200

    def add_key(self, kid, algorithm="ES256"):
        is_rsa = algorithm == "RS256"
        key = (
            rsa.generate_private_key(65537, 2048)
            if is_rsa
            else ec.generate_private_key(ec.SECP256R1())
        )
        self.private[kid] = key, algorithm
        public = jwt.get_algorithm_by_name(algorithm).to_jwk(key.public_key(), as_dict=True)
        self.published.append(public | {"kid": kid})

    def token(self, kid, subject="ann", **claims):
        return token(subject, *self.private[kid], kid, **claims)


@contextlib.contextmanager
def running_issuer():
    issuer = Issuer()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            issuer.fetches += 1
            self.send_response(issuer.status)
            self.end_headers()
            self.wfile.write(json.dumps({"keys": issuer.published}).encode())

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        issuer.url = f"http://127.0.0.1:{server.server_port}/jwks.json"
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        try:
            yield issuer
        finally:
            server.shutdown()
