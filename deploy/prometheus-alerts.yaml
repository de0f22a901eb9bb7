# Name this file under rule_files in prometheus.yml, and scrape the server as the job "hloserve".
groups:
  - name: hloserve
    rules:
      - alert: HloserveDown
        expr: up{job="hloserve"} == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} does not answer, or refuses the scraper's API key."
      - alert: HloserveServerErrors
        expr: |
          sum by (instance, model) (rate(hloserve_http_requests_total{status=~"5..", route!~".*health.*"}[5m]))
            / sum by (instance, model) (rate(hloserve_http_requests_total{route!~".*health.*|/metrics"}[5m])) > 0.05
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "Over 5% of the requests to {{ $labels.instance }} {{ $labels.model }} end in a server error."
      - alert: HloserveGenerationsFail # A stream that fails has already sent its 200.
        expr: |
          sum by (instance) (rate(hloserve_requests_total{outcome="failed"}[5m]))
            / sum by (instance) (rate(hloserve_requests_total[5m])) > 0.05
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "Over 5% of the generations on {{ $labels.instance }} fail."
      - alert: HloserveStalled
        expr: hloserve_requests_running > 0 and on (instance) rate(hloserve_generated_tokens_total[5m]) == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} has requests in its batch, and has not generated a token for five minutes."
      - alert: HloserveTurnsRequestsAway
        expr: sum by (instance, model) (rate(hloserve_http_requests_total{status="429"}[5m])) > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} is at a limit for {{ $labels.model }}. Add replicas, or raise --max-queue."
      - alert: HloserveQueueIsSlow
        expr: histogram_quantile(0.95, sum by (instance, model, le) (rate(hloserve_queue_seconds_bucket[5m]))) > 10
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "One request in twenty waits over 10 seconds for {{ $labels.model }} on {{ $labels.instance }}."
      - alert: HloserveCacheIsTooSmall
        expr: rate(hloserve_preemptions_total[10m]) > 0.1
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} keeps recomputing requests for lack of KV cache. Lower --max-batch, or add memory."
