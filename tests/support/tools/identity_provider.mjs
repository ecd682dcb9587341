// A real OpenID Connect provider on loopback. A user's groups are the parts of their login after each plus sign.
// POST /fault/NAME makes it misbehave in that one way, until the next such request.
import { createSign, generateKeyPairSync } from "node:crypto";
import { createServer } from "node:http";
import Provider from "oidc-provider";

const [callback, secret] = process.argv.slice(2);
const [own, stranger] = [0, 1].map(() => generateKeyPairSync("rsa", { modulusLength: 2048 }).privateKey);
const server = createServer();
await new Promise((listening) => server.listen(0, "127.0.0.1", listening));
const issuer = `http://127.0.0.1:${server.address().port}`;

let fault = "none";
let groups = null;
const provider = new Provider(issuer, {
  clients: [{ client_id: "console", client_secret: secret, redirect_uris: [callback] }],
  jwks: { keys: [own.export({ format: "jwk" })] },
  pkce: { required: () => true },
  claims: { openid: ["sub"], profile: ["name"], groups: ["groups"] },
  features: { devInteractions: { enabled: false } },
  findAccount: (_, login) => {
    const [name, ...inLogin] = login.split("+");
    return { accountId: login, claims: () => ({ sub: login, name, groups: groups ?? inLogin }) };
  },
});

// Its own sign-in pages load fonts from another host.
async function interact(context) {
  const { params } = await provider.interactionDetails(context.req, context.res);
  const accountId = context.query.login;
  if (!accountId) {
    context.type = "html";
    context.body = '<link rel="icon" href="data:,"><form><label>Login <input name="login"></label><button>Go on</button></form>';
    return;
  }
  const grant = new provider.Grant({ accountId, clientId: params.client_id });
  grant.addOIDCScope(params.scope);
  const result = { login: { accountId }, consent: { grantId: await grant.save() } };
  context.redirect(await provider.interactionResult(context.req, context.res, result));
}

function tamper(token) {
  const [header, payload] = token.split(".", 2).map((part) => JSON.parse(Buffer.from(part, "base64url")));
  const changes = { nonce: { nonce: "another" }, audience: { aud: "another" }, issuer: { iss: `${issuer}/another` } };
  const overage = { _claim_names: { groups: "elsewhere" } };
  Object.assign(payload, { ...changes, expiry: { exp: 1 }, "groups-in-token": { groups: ["ops"] }, overage }[fault]);
  if (fault === "unsigned") header.alg = "none";
  const signed = [header, payload].map((part) => Buffer.from(JSON.stringify(part)).toString("base64url")).join(".");
  if (fault === "unsigned") return `${signed}.`;
  return `${signed}.${createSign("sha256").update(signed).sign(fault === "signature" ? stranger : own, "base64url")}`;
}

provider.use(async (context, next) => {
  if (context.path.startsWith("/fault/")) {
    fault = context.path.slice("/fault/".length);
    groups = context.query.groups?.split(",") ?? null;
    context.status = 204;
  } else if (fault === "down") {
    context.status = 502;
  } else if (context.path.startsWith("/interaction/")) {
    await interact(context);
  } else {
    await next();
    if (context.body?.id_token && fault !== "none") context.body.id_token = tamper(context.body.id_token);
    if (fault === "no-groups-scope" && context.body?.scopes_supported) context.body.scopes_supported = ["openid"];
    const location = context.response.get("location");
    if (fault === "state" && location?.startsWith(callback)) context.redirect(location.replace("state=", "state=0"));
  }
});
server.on("request", provider.callback());
process.stdin.on("end", () => process.exit()).resume();
console.log(issuer);
