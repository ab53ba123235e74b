"""Turns Hadoop's settings into pyarrow's options, so that a URL is the place that Spark means."""

import os
from collections.abc import Mapping
from typing import Any

from spark_dl_ml._storage.filesystems import split

PATTERNS = {
    "s3": r"^fs\.(s3\.impl|s3a\.(.*\.)?(endpoint|region|key|session\.token|ssl\.enabled))$",
    "abfs": r"^fs\.azure\.account\.key\.",
    "hdfs": r"^(fs\.(defaultFS$|viewfs\.mounttable\.)|dfs\.(replication$|nameservices$|ha\.namen"
    r"odes\.|namenode\.rpc-address|client\.(failover\.proxy\.provider|use\.datanode\.hostname)))",
}
"""By kind of store, the names of the settings that matter."""

_IDENTITIES = {"access_key", "anonymous", "role_arn"}
_S3_KEYS = {
    "access.key": "access_key",
    "secret.key": "secret_key",
    "session.token": "session_token",
}


def inherited(url: str, settings: Mapping[str, str], own: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options that the settings add to the user's `own`."""
    store, authority, _ = split(url)
    if store == "hdfs":
        return {"extra_conf": dict(settings)}
    if store == "abfs":
        key = settings.get(f"fs.azure.account.key.{authority.partition('@')[2]}")
        has_credentials = own.keys() & {"account_name", "account_key", "sas_token", "client_id"}
        return {"account_key": key} if key and not has_credentials else {}
    stands_for_s3a = "S3A" in settings.get("fs.s3.impl", "S3A") and not own.keys() & _IDENTITIES
    # Spark's keys are for Spark's endpoint alone.
    has_endpoint = "endpoint_override" in own or any(
        n.startswith("AWS_ENDPOINT") for n in os.environ
    )
    is_sparks = (url.startswith("s3a:") or stands_for_s3a) and not has_endpoint
    return _for_s3(authority, settings, own) if is_sparks else {}


def _for_s3(bucket: str, settings: Mapping[str, str], own: Mapping[str, Any]) -> dict[str, Any]:
    def setting(name: str) -> str:
        return settings.get(f"fs.s3a.bucket.{bucket}.{name}", settings.get(f"fs.s3a.{name}", ""))

    options = {}
    if not own.keys() & _IDENTITIES:
        options = {option: setting(name) for name, option in _S3_KEYS.items()}
    if setting("endpoint") not in ("", "s3.amazonaws.com"):
        options["endpoint_override"] = setting("endpoint")
        options["region"] = setting("endpoint.region")
        options["scheme"] = "http" if setting("connection.ssl.enabled") == "false" else ""
    return {name: value for name, value in options.items() if value}
