"""What the Hugging Face hub's client needs before a download."""

LONGEST_WAIT_SECONDS = 24 * 60 * 60


def limit_timeouts() -> None:
    """Users of a mirror set these to years, to mean no limit. The client's HTTP library then
    raises OverflowError on each new connection, as the system cannot wait for over 24 days."""
    from huggingface_hub import constants

    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, LONGEST_WAIT_SECONDS)
    constants.HF_HUB_DOWNLOAD_TIMEOUT = min(constants.HF_HUB_DOWNLOAD_TIMEOUT, LONGEST_WAIT_SECONDS)
