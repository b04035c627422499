# Prometheus rules for the service, scraped as the job `watchnext`.
groups:
  - name: watchnext
    rules:
      - alert: WatchnextDown
        expr: absent(up{job="watchnext"} == 1)
        for: 2m
        labels: {severity: page}
        annotations:
          summary: No replica answers. See their logs, and run `watchnext doctor`.

      - alert: WatchnextEventsRefused
        expr: sum(rate(watchnext_requests_total{call=~"/events|/items", status=~"5.."}[5m])) > 0
        for: 10m
        labels: {severity: page}
        annotations:
          summary: The inbox cannot take events, and callers must keep them. Check PostgreSQL.

      - alert: WatchnextListsFailing
        expr: >
          sum(rate(watchnext_requests_total{call=~"/recommend|/rank|/similar", status=~"5.."}[5m]))
          / sum(rate(watchnext_requests_total{call=~"/recommend|/rank|/similar"}[5m])) > 0.01
        for: 5m
        labels: {severity: page}
        annotations:
          summary: Over 1% of calls for lists fail. A 503 means that more replicas are needed.

      - alert: WatchnextListsDegraded
        expr: >
          sum(rate(watchnext_list_seconds_count{degraded="true"}[5m]))
          / sum(rate(watchnext_list_seconds_count[5m])) > 0.05
        for: 10m
        labels: {severity: page}
        annotations:
          summary: Over 5% of lists are made without a store or a model. Run `watchnext doctor`.

      - alert: WatchnextListsSlow
        expr: histogram_quantile(0.99, sum by (le) (rate(watchnext_list_seconds_bucket[5m]))) > 0.25
        for: 15m
        labels: {severity: ticket}
        annotations:
          summary: The slowest 1% of lists take over 250 ms.

      - alert: WatchnextVersionMissing
        expr: watchnext_versions_missing > 0
        for: 10m
        labels: {severity: ticket}
        annotations:
          summary: A replica cannot load a version that should serve. Its log says why.

      - alert: WatchnextListsUnlogged
        expr: sum(increase(watchnext_unlogged_lists_total[10m])) > 0
        labels: {severity: ticket}
        annotations:
          summary: Served lists were dropped from the log, so training and rollouts lack them.

      - alert: WatchnextNoFeedback
        expr: >
          sum(rate(watchnext_list_seconds_count[30m])) > 0
          unless sum(rate(watchnext_accepted_rows_total{table="events"}[30m])) > 0
        for: 30m
        labels: {severity: ticket}
        annotations:
          summary: Lists go out and no events come back. Drop this rule if feedback comes by export.
