"""What a node's flags say of its S3 tier."""

import re

from kvcairn.util.sizes import parse_size
from kvcairn_cli.common.options import Failure, parsed
from kvcairn_node.config import S3Config

_URL = re.compile(r"s3://([a-z0-9][a-z0-9.-]{1,61}[a-z0-9])((?:/[\w=-][\w.=-]*)*)/?", re.ASCII)
_ENDPOINT = re.compile(r"https?://([\w.-]+|\[[0-9a-fA-F:]+\])(:[0-9]{1,5})?(/[\w./-]*)?", re.ASCII)


def s3_config(url: str | None, size: str | None, endpoint: str, region: str) -> S3Config | None:
    """No message repeats a URL, in which someone may have put a key."""
    if not url:
        if size or endpoint or region:
            raise Failure("--s3-size, --s3-endpoint and --s3-region need --s3 s3://BUCKET/PREFIX")
        return None
    if not (found := _URL.fullmatch(url)):
        raise Failure(
            "--s3: write s3://BUCKET or s3://BUCKET/PREFIX, with a bucket's name of 3 to 63 small letters, "
            "digits, dots and hyphens, and a prefix of letters, digits and / . _ = -"
        )
    if not size:
        raise Failure("--s3 needs --s3-size, since a bucket has no limit of its own")
    if endpoint and not _ENDPOINT.fullmatch(endpoint):
        raise Failure("--s3-endpoint: write https://HOST or http://HOST:PORT, with no user or key in it")
    if not re.fullmatch(r"[a-zA-Z0-9-]*", region):
        raise Failure(f"--s3-region: {region!r} is not a region's name, such as eu-west-1")
    return S3Config(found[1], found[2].strip("/"), parsed("--s3-size", parse_size, size), endpoint, region)
