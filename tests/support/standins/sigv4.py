"""Checks a Signature Version 4 as AWS describes it, with the standard library alone."""

import hashlib
import hmac
import re
from urllib.parse import quote

_AUTHORIZATION = re.compile(r"AWS4-HMAC-SHA256 Credential=([^/]+)/(\S+), ?SignedHeaders=(\S+), ?Signature=(\w+)")


def signed_by(method, target, headers, body, *, key_id, secret, region, service="bedrock"):
    """`target` is the path and query as they were sent, and `headers` has its names in lower case."""
    given = _AUTHORIZATION.fullmatch(headers.get("authorization", ""))
    when = headers.get("x-amz-date", "")
    scope = [when[:8], region, service, "aws4_request"]
    if not given or given[1] != key_id or given[2] != "/".join(scope):
        return False
    names = given[3].split(";")
    if not {"host", "x-amz-date", *({"x-amz-security-token"} & set(headers))} <= set(names) <= set(headers):
        return False
    path, _, query = target.partition("?")
    request = [
        method,
        quote(path),  # a second time
        "&".join(sorted(query.split("&"))),
        "".join(f"{name}:{' '.join(headers[name].split())}\n" for name in names),
        given[3],
        hashlib.sha256(body).hexdigest(),
    ]
    text = "\n".join(["AWS4-HMAC-SHA256", when, given[2], hashlib.sha256("\n".join(request).encode()).hexdigest()])
    key = f"AWS4{secret}".encode()
    for step in (*scope, text):
        key = hmac.digest(key, step.encode(), "sha256")
    return key.hex() == given[4]
