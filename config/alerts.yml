# Prometheus alerts for a scrape job named relayd. List this file under rule_files.
groups:
  - name: relayd
    rules:
      - alert: RelaydDown
        expr: up{job="relayd"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          description: "Prometheus cannot reach the admin listener. Run `relayd doctor` on the host."

      - alert: RelaydCarriesNothing
        expr: rate(relayd_derp_received_packets_total[10m]) > 1 and rate(relayd_derp_sent_packets_total[10m]) == 0
        for: 10m
        labels: {severity: critical}
        annotations:
          description: "Clients send, and nothing is delivered. `relayd status` lists the drops by reason."

      - alert: RelaydDropsPackets
        expr: >-
          sum by (job, instance) (rate(relayd_dropped_packets_total{reason=~"queue_full|memory_budget|stale|.*_buffer_full"}[5m]))
          > 0.02 * sum by (job, instance) (
            rate(relayd_derp_sent_packets_total[5m]) + rate(relayd_peer_relay_forwarded_packets_total[5m])
            + rate(relayd_wireguard_forwarded_packets_total[5m]) + rate(relayd_wireguard_hub_forwarded_packets_total[5m])
          ) + 1
        for: 15m
        labels: {severity: warning}
        annotations:
          description: "Over 2% of packets are lost to full queues or buffers. Look for slow receivers, and at CPU and UDP buffers."

      - alert: RelaydCertificateExpires
        expr: relayd_certificate_days_left < 1.5
        for: 15m
        labels: {severity: critical}
        annotations:
          description: "Clients will refuse DERP within a day and a half. The log says why renewal fails."

      - alert: RelaydCertificateNotRenewed
        expr: relayd_certificate_days_left < 10 and max_over_time(relayd_certificate_days_left[14d]) > 10
        for: 1h
        labels: {severity: warning}
        annotations:
          description: "Under ten days are left. Renew the certificate."

      - alert: RelaydMeshLinkDown
        expr: relayd_mesh_links{state="down"} > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          description: "Clients of different servers cannot reach each other. `relayd doctor` gives the cause."

      - alert: RelaydRegionSplit
        expr: relayd_problems{kind="region_split"} > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          description: "The mesh lacks a server of the region. `relayd status` says which, and the fix."

      - alert: RelaydDatabaseUnreachable
        expr: relayd_problems{kind="database_unreachable"} > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          description: "Kicks and usage are not shared. `relayd status` gives the cause."

      - alert: RelaydTailnetNotConnected
        expr: sum by (job, instance) (relayd_tailnets{state!="connected"}) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          description: "New nodes are not admitted, and removed ones stay. `relayd doctor` gives the cause."

      - alert: RelaydVerifierDown
        expr: >-
          sum by (job, instance, source) (rate(relayd_admission_checks_total{outcome=~"unavailable|fail_open|remembered"}[10m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          description: "The source {{ $labels.source }} gives no answers. Check the verify URL or tailscaled."

      - alert: RelaydQuotaNearlyUsed
        expr: >-
          relayd_monthly_usage_bytes / relayd_monthly_quota_bytes > 0.9
          or relayd_tenant_monthly_usage_bytes / relayd_tenant_monthly_quota_bytes > 0.9
        for: 5m
        labels: {severity: warning}
        annotations:
          description: "Over 90% of a monthly quota is used. Raise it and send SIGHUP, or traffic will stop."

      - alert: RelaydLimitNearlyUsed
        expr: relayd_limit_monthly_usage_bytes / relayd_limit_monthly_quota_bytes > 0.9
        for: 5m
        labels: {severity: warning}
        annotations:
          description: "Over 90% of the quota of limit {{ $labels.limit }} is used. `relayd status` says whose it is."

      - alert: RelaydUsageNotStored
        expr: increase(relayd_usage_save_failures_total[10m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          description: "The state directory cannot be written. Check the disk."

      - alert: RelaydShortOfFiles
        expr: relayd_open_files / relayd_open_files_limit > 0.8
        for: 5m
        labels: {severity: warning}
        annotations:
          description: "New clients will soon have to wait. Raise the open-file limit."

      - alert: RelaydProblem
        expr: relayd_problems > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          description: "The relay reports {{ $labels.kind }}. `relayd status` shows what it saw, and the fix."
