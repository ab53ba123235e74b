"""Turns Hadoop's settings into pyarrow's options, so that a URL is the place that Spark means."""

import os
import re
from collections.abc import Mapping
from typing import Any

from spark_dl_ml._storage.filesystems import split

PATTERNS = {
    "s3": r"^fs\.s3a?\.",
    "gs": r"^fs\.gs\.encryption\.",
    "abfs": r"^fs\.azure\.(account\.key|encryption)\.",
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
_S3A_ENCRYPTION = ("encryption.algorithm", "server-side-encryption-algorithm")
# The same for the other connectors: EMR's, Google's and Azure's.
_ENCRYPTION = (
    r"fs\.(s3\.(serverSideEncryption\.kms\.keyId|cse\.enabled)|gs\.encryption\.key"
    r"|azure\.encryption\.(encoded\.client-provided-key|context\.provider\.type))"
)


def inherited(url: str, settings: Mapping[str, str], own: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options that the settings add to the user's `own`."""
    store, authority, _ = split(url)
    if store == "gs":
        return {}
    if store == "hdfs":  # The driver and the workers are one user there, so nobody else need read.
        return {"extra_conf": {**settings, "fs.permissions.umask-mode": "077"}}
    if store == "abfs":
        key = settings.get(f"fs.azure.account.key.{authority.partition('@')[2]}")
        has_credentials = own.keys() & {"account_name", "account_key", "sas_token", "client_id"}
        return {"account_key": key} if key and not has_credentials else {}
    has_own_keys = url.startswith("s3:") and own.keys() & _IDENTITIES
    # Spark's keys are for Spark's endpoint alone.
    has_endpoint = "endpoint_override" in own or any(
        n.startswith("AWS_ENDPOINT") for n in os.environ
    )
    is_sparks = _is_s3a(url, settings) and not has_own_keys and not has_endpoint
    return _for_s3(authority, settings, own) if is_sparks else {}


def encrypting_setting(url: str, settings: Mapping[str, str]) -> str | None:
    """Name the setting by which Spark encrypts what it writes there, beyond the store's default."""
    authority = split(url)[1]
    pattern = rf"{_ENCRYPTION}(\.{re.escape(authority.partition('@')[2])})?"
    names = [name for name in settings if re.fullmatch(pattern, name)]
    harmless = {"", "false"}
    if _is_s3a(url, settings):
        of_bucket = settings.keys() & {f"fs.s3a.bucket.{authority}.{n}" for n in _S3A_ENCRYPTION}
        names += sorted(of_bucket) or [f"fs.s3a.{name}" for name in _S3A_ENCRYPTION]
        endpoint = _for_s3(authority, settings, {}).get("endpoint_override", "amazonaws.com")
        if endpoint.endswith("amazonaws.com"):  # It encrypts every object at least so.
            harmless.add("AES256")
    return next((name for name in names if settings.get(name, "") not in harmless), None)


def _is_s3a(url: str, settings: Mapping[str, str]) -> bool:
    stands_for_s3a = url.startswith("s3:") and "S3A" in settings.get("fs.s3.impl", "S3A")
    return url.startswith("s3a:") or stands_for_s3a


def _for_s3(bucket: str, settings: Mapping[str, str], own: Mapping[str, Any]) -> dict[str, Any]:
    def setting(name: str) -> str:
        return settings.get(f"fs.s3a.bucket.{bucket}.{name}", settings.get(f"fs.s3a.{name}", ""))

    options = {"region": setting("endpoint.region")}
    if not own.keys() & _IDENTITIES:
        options |= {option: setting(name) for name, option in _S3_KEYS.items()}
    if setting("endpoint") not in ("", "s3.amazonaws.com"):
        options["endpoint_override"] = setting("endpoint")
        options["scheme"] = "http" if setting("connection.ssl.enabled") == "false" else ""
    return {name: value for name, value in options.items() if value}
