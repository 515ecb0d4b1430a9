# Prometheus alert rules for Despina. See docs/how-to/monitoring.md.
# The rules on a version leave out a shadow, which answers no client and is known by despina_shadow_requests_total.
groups:
  - name: despina
    rules:
      # A target is known as Despina by a metric that it served in the last day, so the job may have any name.
      - alert: DespinaServerDown
        expr: up == 0 and on (job, instance) last_over_time(despina_pending_limit_bytes[1d])
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "Despina on {{ $labels.instance }} does not answer scrapes."
          description: >-
            Check that the process runs and that its metrics port can be reached. If it exited, read the end of its log,
            and check whether it was killed for lack of memory.

      - alert: DespinaModelDown
        expr: despina_instances_up == 0 unless ignoring (outcome) despina_shadow_requests_total
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "Model {{ $labels.model }} v{{ $labels.version }} on {{ $labels.instance }} has no running instance."
          description: >-
            Its workers died and cannot start again. The log and POST /v2/repository/index give the reason. Fix that,
            and load the model again if its files changed.

      - alert: DespinaModelStuck
        expr: |
          nv_inference_pending_request_count > 0 and rate(nv_inference_request_success[5m]) == 0
            unless ignoring (outcome) despina_shadow_requests_total
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "Requests wait for {{ $labels.model }} v{{ $labels.version }} on {{ $labels.instance }}, and none succeeds."
          description: >-
            A worker probably hangs. Restart the server, and set the model parameter max_execution_seconds so that the
            server replaces such a worker by itself.

      # Only BACKEND counts: the other reasons are mostly the client's doing, or have an alert of their own.
      - alert: DespinaRequestsFailing
        expr: |
          sum without (reason) (rate(nv_inference_request_failure{reason="BACKEND"}[5m]))
            / (rate(nv_inference_request_success[5m]) + sum without (reason) (rate(nv_inference_request_failure[5m])))
            > 0.05
            unless ignoring (outcome) despina_shadow_requests_total
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: >-
            Model {{ $labels.model }} v{{ $labels.version }} on {{ $labels.instance }} fails
            {{ $value | humanizePercentage }} of its requests.
          description: >-
            The model returns errors, or its worker dies. Read the errors in the log or in the clients' responses. If
            they began with a new version, go back to the previous one.

      # The second part finds a version that fails in a model's first load, where the counter begins above 0.
      # The third finds a failure at start-up, which no scrape saw as an increase, and lasts until it is fixed.
      # On demand, a model that has loaded since may have been evicted, so there a success counts as the fix.
      - alert: DespinaModelLoadFailed
        expr: |
          sum without (outcome) (increase(despina_model_loads_total{outcome=~"failed|timed_out"}[15m])) > 0
          or (
            sum without (outcome) (despina_model_loads_total{outcome=~"failed|timed_out"}) > 0
              unless ignoring (outcome) despina_model_loads_total offset 15m
              and on (job, instance) despina_pending_limit_bytes offset 15m
          )
          or (
            sum without (outcome) (despina_model_loads_total{outcome=~"failed|timed_out"}) > 0
              unless ignoring (version, state) despina_model_state{state="ready"}
              unless ignoring (outcome) (
                despina_model_loads_total{outcome="succeeded"} > 0 and on (job, instance) despina_on_demand_loads_total
              )
          )
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "Model {{ $labels.model }} failed to load on {{ $labels.instance }}."
          description: >-
            The log and POST /v2/repository/index give the reason. Fix the model and load it again, or unload it. If an
            older copy was serving, it still is.

      - alert: DespinaWorkersKeepDying
        expr: increase(despina_worker_restarts_total[15m]) >= 3 unless ignoring (outcome) despina_shadow_requests_total
        labels: {severity: warning}
        annotations:
          summary: "The workers of {{ $labels.model }} v{{ $labels.version }} on {{ $labels.instance }} keep dying."
          description: >-
            The log gives each worker's exit code or signal. SIGKILL usually means that memory ran out, or that a batch
            ran past max_execution_seconds.

      - alert: DespinaRefusingRequests
        expr: |
          sum without (cause) (rate(despina_refusals_total[5m]))
            / (rate(nv_inference_request_success[5m]) + sum without (reason) (rate(nv_inference_request_failure[5m])))
            > 0.01
            unless ignoring (outcome) despina_shadow_requests_total
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: >-
            Model {{ $labels.model }} v{{ $labels.version }} on {{ $labels.instance }} refuses
            {{ $value | humanizePercentage }} of its requests under load.
          description: >-
            Run `despina explain {{ $labels.model }}` to see what would add capacity, or add a replica.

      - alert: DespinaSendersHeldBack
        expr: despina_held_requests > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Despina on {{ $labels.instance }} has no room for new requests, so clients wait."
          description: >-
            Requests in progress fill --max-pending-bytes. Add capacity to the model with the longest queue, or raise
            the limit if the machine has memory to spare.

      - alert: DespinaEventLoopSaturated
        expr: histogram_quantile(0.9, rate(despina_event_loop_lag_seconds_bucket[5m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The event loop on {{ $labels.instance }} lags by {{ $value | humanizeDuration }}, which delays every model."
          description: >-
            Send binary tensors in place of JSON. If cores are idle, add --io-workers; otherwise add CPUs or a replica.
