from llamaserve.api.http.reading import BodyBudget

__all__ = ["BodyBudget"]
