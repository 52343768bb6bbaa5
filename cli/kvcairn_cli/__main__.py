"""Where `kvcairn` and `kubectl kvcairn` start."""

from kvcairn_cli.common.imports import without_collections


def kvcairn() -> None:
    with without_collections():
        from kvcairn_cli.main import main
    main()


def kubectl_kvcairn() -> None:
    with without_collections():
        from kvcairn_cli.kubectl import main
    main()


if __name__ == "__main__":
    kvcairn()
