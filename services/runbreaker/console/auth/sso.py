"""Single sign-on by OpenID Connect: the code flow with PKCE, and the member that its claims stand for.

Authlib speaks the protocol and checks the ID token. It is imported at the first sign-in, since most consoles have none.
"""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Final, NamedTuple, get_args

from runbreaker.console.auth.bootstrap import IDENTITY_PROVIDER
from runbreaker.console.auth.credentials import new_member, new_token
from runbreaker.console.context import Context, Session
from runbreaker.console.errors import ConsoleError
from runbreaker.console.settings import DISCOVERY, ConsoleSettings
from runbreaker.schemas.commands import AddMember
from runbreaker.schemas.directory import MemberEntry
from runbreaker.schemas.fields import MAX_NAME, Role

CALLBACK: Final = "/sign-in/callback"
PROVIDER_SECONDS: Final = 10

logger = logging.getLogger(__name__)


class Flow(NamedTuple):
    """The secrets of one sign-in, which its browser keeps until the provider sends it back."""

    state: str
    nonce: str
    verifier: str


async def authorization_url(settings: ConsoleSettings, flow: Flow) -> str:
    with _provider_errors():
        client = _client(settings)
        # Entra and Google refuse a scope that they do not list.
        has_groups = "groups" in ((await client.load_server_metadata()).get("scopes_supported") or ())
        scope = settings.oidc_scopes or "openid profile email" + " groups" * has_groups
        found = await client.create_authorization_url(
            f"{settings.console_url}{CALLBACK}",
            scope=scope,
            state=flow.state,
            nonce=flow.nonce,
            code_verifier=flow.verifier,
        )
    return str(found["url"])


async def claims_of(settings: ConsoleSettings, flow: Flow, code: str) -> Mapping[str, Any]:
    """Trade the code for the user's claims. Those that the ID token lacks come from the userinfo endpoint."""
    with _provider_errors():
        client = _client(settings)
        token = await client.fetch_access_token(
            f"{settings.console_url}{CALLBACK}", code=code, code_verifier=flow.verifier
        )
        claims = token["userinfo"] = await client.parse_id_token(token, flow.nonce)
        if claims is None:
            raise refused("The identity provider sent no ID token.")
        if settings.oidc_groups_claim not in claims and "userinfo_endpoint" in client.server_metadata:
            return {**await client.userinfo(token=token), **claims}
        return dict(claims)


async def member_for(context: Context, claims: Mapping[str, Any]) -> MemberEntry:
    """Make the member, or bring their name and role up to date."""
    settings = context.settings
    role, name = _role(settings, claims), _name(claims)
    await context.refresh_directory()
    org = context.directory.orgs.get(settings.oidc_org)
    if org is None:
        raise ConsoleError(503, "sso_unavailable", "RUNBREAKER_OIDC_ORG names no organization. Tell the operator.")
    subject = f"{claims['iss']} {claims['sub']}"
    known = [member for member in org.members.values() if member.subject == subject]
    member = next((member for member in known if not member.removed_at), None)
    if member is None:
        # Nobody is given the token. The id follows from the subject, so two first sign-ins at once make one member.
        seed = f"{len(known)} {subject}"
        new = member = new_member(settings.oidc_org, name, role, new_token(), seed)
        new.subject = subject
        command = AddMember(org_id=new.org_id, actor=IDENTITY_PROVIDER, member=new)
        await Session(context, new, seed).create(command, lambda: org.members.get(new.id, new).created_at)
    elif (member.name, member.role) != (name, role):
        await Session(context, member).edit_member(member.id, name, role, IDENTITY_PROVIDER)
    return org.members[member.id]


def refused(why: str) -> ConsoleError:
    return ConsoleError(401, "sso_refused", f"You are not signed in. {why}")


def _role(settings: ConsoleSettings, claims: Mapping[str, Any]) -> Role:
    groups = claims.get(settings.oidc_groups_claim)
    groups = groups if isinstance(groups, list) else [groups]
    given = {role for group, role in settings.oidc_roles.items() if group in groups}
    roles: tuple[Role, ...] = get_args(Role)  # the one that may change the most comes first
    for role in roles:
        if role in given:
            return role
    elsewhere = claims.get("_claim_names")  # Entra gives this in place of more than 200 groups
    if claims.get("hasgroups") or (isinstance(elsewhere, dict) and settings.oidc_groups_claim in elsewhere):
        raise ConsoleError(
            403,
            "forbidden",
            "You are not signed in. You are in too many groups for the identity provider to list. Ask the operator to "
            "have it send only the groups assigned to this application, or to use its roles.",
        )
    logger.info("%r is in no group of RUNBREAKER_OIDC_ROLES; their groups are %.500r", claims["sub"], groups)
    raise ConsoleError(403, "forbidden", "You are not signed in. You are in no group that has a role here.")


def _name(claims: Mapping[str, Any]) -> str:
    names = (str(claims.get(claim) or "").strip() for claim in ("name", "preferred_username", "email", "sub"))
    return next(filter(None, names), "Unnamed")[:MAX_NAME]


def _client(settings: ConsoleSettings) -> Any:
    """One for each step, so that nothing is cached: a provider's new keys work at once, and an outage shows at once."""
    from authlib.integrations.base_client import BaseApp, FrameworkIntegration
    from authlib.integrations.base_client.async_app import AsyncOAuth2Mixin
    from authlib.integrations.base_client.async_openid import AsyncOpenIDMixin
    from authlib.integrations.httpx_client import AsyncOAuth2Client

    class Client(AsyncOAuth2Mixin, AsyncOpenIDMixin, BaseApp):
        client_cls = AsyncOAuth2Client

    assert settings.oidc_client_secret
    return Client(
        FrameworkIntegration("oidc"),
        client_id=settings.oidc_client_id,
        client_secret=settings.oidc_client_secret.get_secret_value(),
        server_metadata_url=f"{settings.oidc_issuer}{DISCOVERY}",
        client_kwargs={"code_challenge_method": "S256", "timeout": PROVIDER_SECONDS},
    )


@contextmanager
def _provider_errors() -> Iterator[None]:
    from authlib.common.errors import AuthlibBaseError
    from httpx2 import HTTPError
    from joserfc.errors import JoseError

    try:
        yield
    except (AuthlibBaseError, JoseError) as error:
        logger.warning("A single sign-on was refused: %.500r", str(error))
        raise refused(f"The identity provider's answer was not accepted ({str(error).strip(': ')[:200]}).") from None
    except (HTTPError, ValueError, LookupError, RuntimeError) as error:
        logger.warning("The identity provider failed: %s: %.500s", type(error).__name__, error)
        message = "The identity provider did not answer properly. Try again shortly, or sign in with a token."
        raise ConsoleError(503, "sso_unavailable", message) from None
