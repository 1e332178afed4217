"""Reads `~/.aws` and `AWS_PROFILE`, which obstore reads only through boto3."""

from __future__ import annotations

import logging
import os
from collections.abc import Mapping
from datetime import timedelta
from typing import Any

from savegame.errors import MirrorError, missing_extra

log = logging.getLogger("savegame")

_FILES = {"AWS_SHARED_CREDENTIALS_FILE": "~/.aws/credentials", "AWS_CONFIG_FILE": "~/.aws/config"}
_KEYS_LAST = timedelta(minutes=10)  # boto3 hands out no temporary keys that have less left


def options_from_profile(url: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the credentials, region and endpoint of the user's profile, where nothing else sets them.

    The options and the environment both come first.
    """
    given = _given(options)
    has_keys = bool(given.get("access_key_id") or given.get("credential_provider"))
    has_keys = has_keys or str(given.get("skip_signature")).lower() in ("true", "1", "yes", "y", "on")
    named = bool(given.get("profile") or given.get("default_profile"))
    files = [os.path.expanduser(os.environ.get(name, default)) for name, default in _FILES.items()]
    if not named and (has_keys or not any(map(os.path.isfile, files))):
        return {}
    try:
        import boto3
        from botocore.exceptions import BotoCoreError, ClientError
    except ImportError:
        if named and not has_keys:
            raise missing_extra("AWS_PROFILE", "mirror", "boto3") from None
        log.warning("%s", missing_extra("Reading ~/.aws", "mirror", "boto3"))  # the machine may have a role
        return {}
    try:
        found = _read(boto3.Session(), has_keys)
    except (BotoCoreError, ClientError, ValueError, OSError) as error:
        if has_keys:
            log.warning("The AWS profile is left out: %s", error)
            return {}
        raise MirrorError(
            f"{url} cannot be opened: {str(error).rstrip('.')}. Check AWS_PROFILE, {files[0]} and {files[1]}, or set "
            "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
        ) from None
    if given.get("region") or given.get("default_region"):
        found.pop("region", None)
    if given.get("endpoint") or given.get("endpoint_url") or given.get("endpoint_url_s3"):
        found.pop("endpoint", None)
    return found


def _given(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options and the environment's settings, in lower case and without the `aws_` that obstore allows."""
    environment = {name: text for name, text in os.environ.items() if name.startswith("AWS_")}
    settings = {**environment, **options, **(options.get("config") or {})}
    return {name.lower().removeprefix("aws_"): value for name, value in settings.items()}


def _read(session: Any, has_keys: bool) -> dict[str, Any]:
    """Return obstore's options for a boto3 session. Its credentials are left out if the user `has_keys`."""
    import botocore.config
    from obstore.auth.boto3 import Boto3CredentialProvider

    found: dict[str, Any] = {"region": session.region_name} if session.region_name else {}
    unsigned = botocore.config.Config(signature_version=botocore.UNSIGNED)  # so that it looks for no credentials
    usual = unsigned.merge(botocore.config.Config(ignore_configured_endpoint_urls=True))
    endpoint, usual_endpoint = (session.client("s3", config=config).meta.endpoint_url for config in (unsigned, usual))
    if endpoint != usual_endpoint:
        found["endpoint"] = endpoint
    if not has_keys:
        if session.get_credentials() is None:
            raise ValueError(f"the AWS profile {session.profile_name!r} has no credentials")
        provider = found["credential_provider"] = Boto3CredentialProvider(session, ttl=_KEYS_LAST)
        provider.config = {}  # its region would override the user's
    return found
