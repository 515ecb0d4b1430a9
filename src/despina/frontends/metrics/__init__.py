"""GET /metrics, in Prometheus's text format."""

from despina.frontends.metrics.service import metrics_page, metrics_service

__all__ = ["metrics_page", "metrics_service"]
