"""Amazon Bedrock's runtime."""

from typing import Final

from runbreaker.metering.apis.converse import CONVERSE, CONVERSE_STREAM
from runbreaker.metering.apis.invoke import INVOKE, INVOKE_STREAM, TIER_HEADER
from runbreaker.metering.providers.provider import Cloud, Endpoint, Provider, SignRequest, key_in


def _address(region: str) -> str:
    return f"https://bedrock-runtime.{region}.amazonaws.com"


def _make_signer(region: str) -> SignRequest:
    from botocore.auth import SigV4Auth
    from botocore.awsrequest import AWSRequest
    from botocore.exceptions import NoCredentialsError
    from botocore.session import Session

    session = Session()
    session.set_config_variable("region", region)  # for a role, which is assumed in a region
    credentials = session.get_credentials()
    if credentials is None:
        raise NoCredentialsError

    def sign(method: str, url: str, body: bytes) -> dict[str, str]:
        request = AWSRequest(method, url, data=body)
        SigV4Auth(credentials.get_frozen_credentials(), "bedrock", region).add_auth(request)
        return dict(request.headers)

    return sign


BEDROCK: Final = Provider(
    name="bedrock",
    title="Bedrock",
    address="",
    authorize=key_in("authorization"),
    price_list="aws",
    cloud=Cloud(_make_signer, _address, needs_region=True),
    parts={"model": r"\w[\w.:-]{0,127}(?:/\w[\w.:-]{0,126})?"},  # an id, or an ARN
    tier_header=TIER_HEADER,
    endpoints=(
        Endpoint("POST", "/model/{model}/converse", CONVERSE),
        Endpoint("POST", "/model/{model}/converse-stream", CONVERSE_STREAM, "aws"),
        Endpoint("POST", "/model/{model}/invoke", INVOKE),
        Endpoint("POST", "/model/{model}/invoke-with-response-stream", INVOKE_STREAM, "aws"),
        Endpoint("POST", "/model/{model}/count-tokens"),
    ),
)
