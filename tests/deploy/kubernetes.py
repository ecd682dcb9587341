"""A real kube-apiserver over etcd, on loopback. It validates and stores objects; no controller or node runs them."""

import json
import secrets
from contextlib import contextmanager

import trustme
import yaml

from infra.local.kafka import free_ports
from tests.deploy.tools import attempt, output, serving, tool


class Kubernetes:
    def __init__(self, folder):
        self.env = {"HOME": str(folder), "KUBECONFIG": str(folder / "kubeconfig")}

    def helm(self, *arguments):
        return output(tool("helm"), *arguments, env=self.env)

    def kubectl(self, *arguments, objects=()):
        manifest = yaml.safe_dump_all(objects)
        return output(tool("kubectl"), "--warnings-as-errors", *arguments, env=self.env, input=manifest)

    def answers(self, *arguments):
        return attempt(tool("kubectl"), "--request-timeout=10s", *arguments, env=self.env).returncode == 0

    def add_operator_kinds(self):
        """The Prometheus Operator's two kinds, by name only: their fields are not validated."""
        definitions = [
            {
                "apiVersion": "apiextensions.k8s.io/v1",
                "kind": "CustomResourceDefinition",
                "metadata": {"name": f"{kind.lower()}s.monitoring.coreos.com"},
                "spec": {
                    "group": "monitoring.coreos.com",
                    "scope": "Namespaced",
                    "names": {"kind": kind, "plural": f"{kind.lower()}s"},
                    "versions": [{"name": "v1", "served": True, "storage": True, "schema": _ANYTHING}],
                },
            }
            for kind in ("ServiceMonitor", "PrometheusRule")
        ]
        self.kubectl("create", "-f", "-", objects=definitions)


_ANYTHING = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}


def _write_credentials(folder, port):
    authority, token = trustme.CA(key_type=trustme.KeyType.RSA), secrets.token_hex()
    authority.cert_pem.write_to_path(folder / "ca.pem")
    authority.private_key_pem.write_to_path(folder / "accounts.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(folder / "server.pem")
    (folder / "tokens.csv").write_text(f"{token},test,test,system:masters\n")
    cluster = {"server": f"https://127.0.0.1:{port}", "certificate-authority": "ca.pem"}
    config = {
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": "test", "cluster": cluster}],
        "users": [{"name": "test", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "current-context": "test",
    }
    (folder / "kubeconfig").write_text(json.dumps(config))
    (folder / "kubeconfig").chmod(0o600)


@contextmanager
def api_server(folder):
    port, *etcd_ports = free_ports(3)
    clients, peers = (f"http://127.0.0.1:{each}" for each in etcd_ports)
    _write_credentials(folder, port)
    etcd = [
        tool("etcd"),
        "--data-dir=etcd",
        f"--listen-client-urls={clients}",
        f"--advertise-client-urls={clients}",
        f"--listen-peer-urls={peers}",
        f"--initial-advertise-peer-urls={peers}",
        f"--initial-cluster=default={peers}",
    ]
    apiserver = [
        tool("kube-apiserver"),
        f"--etcd-servers={clients}",
        "--bind-address=127.0.0.1",
        "--advertise-address=127.0.0.1",
        "--endpoint-reconciler-type=none",
        f"--secure-port={port}",
        "--tls-cert-file=server.pem",
        "--tls-private-key-file=server.pem",
        "--token-auth-file=tokens.csv",
        "--authorization-mode=RBAC",
        "--service-account-issuer=https://127.0.0.1",
        "--service-account-key-file=accounts.pem",
        "--service-account-signing-key-file=accounts.pem",
        "--service-cluster-ip-range=10.96.0.0/24",
    ]
    with (
        serving(etcd, folder / "etcd.log", cwd=folder, env={}),
        serving(apiserver, folder / "apiserver.log", cwd=folder, env={}) as server,
    ):
        kubernetes = Kubernetes(folder)
        server.wait_until(lambda: kubernetes.answers("get", "--raw", "/readyz"))
        kubernetes.add_operator_kinds()
        server.wait_until(lambda: kubernetes.answers("get", "servicemonitors,prometheusrules"))
        yield kubernetes
