"""botocore's client. Importing that takes longer than a node's start, so only a node with S3 does."""

import contextlib
from collections.abc import Iterator
from typing import Any

import botocore.session
import urllib3
from botocore.config import Config as ClientConfig
from botocore.exceptions import BotoCoreError, ClientError
from botocore.parsers import ResponseParserError

from kvcairn_node.config import S3Config
from kvcairn_node.index.leases import Gone
from kvcairn_node.tiers.shared import TierFailed

_CONNECT_SECONDS, _SILENT_SECONDS = 2, 5


def connect(config: S3Config, connections: int) -> Any:
    """A client with the credentials that AWS's tools would use. It raises TierFailed if there are none."""
    settings = ClientConfig(
        connect_timeout=_CONNECT_SECONDS,
        read_timeout=_SILENT_SECONDS,
        retries={"mode": "standard", "total_max_attempts": 2},
        max_pool_connections=connections,
        # Other servers seldom have a name for each bucket, and some refuse AWS's checksums. We have our own.
        s3={"addressing_style": "path" if config.endpoint else "auto"},
        request_checksum_calculation="when_required",
        response_checksum_validation="when_required",
    )
    session = botocore.session.get_session()
    with translated_errors():
        if not session.get_credentials():
            raise TierFailed("no credentials: set AWS_ACCESS_KEY_ID and its secret, or give the node a role")
        return session.create_client(
            "s3", config.region or None, endpoint_url=config.endpoint or None, config=settings
        )


@contextlib.contextmanager
def translated_errors() -> Iterator[None]:
    """Raise Gone for an object that is not there, and TierFailed for all else that S3 can do wrong."""
    try:
        yield
    except ClientError as error:
        if error.response.get("Error", {}).get("Code") in ("NoSuchKey", "InvalidRange"):
            raise Gone("S3 no longer has it") from error
        raise TierFailed(str(error)) from error
    except (BotoCoreError, ResponseParserError, urllib3.exceptions.HTTPError, OSError) as error:
        raise TierFailed(str(error)) from error
    except (KeyError, ValueError) as error:
        raise TierFailed(f"an answer or a setting makes no sense: {error!r}") from error
