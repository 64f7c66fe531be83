from llamaserve.api.http.errors import log_refusal, masked_path

__all__ = ["log_refusal", "masked_path"]
