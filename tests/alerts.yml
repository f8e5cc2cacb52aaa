# `promtool test rules tests/alerts.yml`. Each alert must fire for the relay that is ill, and not for the sound one.
rule_files: [../config/alerts.yml]
tests:
  - input_series:
      - {series: 'up{instance="ill",job="relayd"}', values: 0+0x90}
      - {series: 'up{instance="sound",job="relayd"}', values: 1+0x90}
    interval: 1m
    alert_rule_test:
      - alertname: RelaydDown
        eval_time: 80m
        exp_alerts:
          - exp_labels: {instance: ill, job: relayd, severity: critical}
            exp_annotations:
              description: "Prometheus cannot reach the admin listener. Run `relayd doctor` on the host."
  - input_series:
      - {series: 'relayd_derp_received_packets_total{instance="ill"}', values: 0+600x90}
      - {series: 'relayd_derp_received_packets_total{instance="sound"}', values: 0+600x90}
      - {series: 'relayd_derp_sent_packets_total{instance="ill"}', values: 0+0x90}
      - {series: 'relayd_derp_sent_packets_total{instance="sound"}', values: 0+600x90}
    interval: 1m
    alert_rule_test:
      - alertname: RelaydCarriesNothing
        eval_time: 80m
        exp_alerts:
          - exp_labels: {instance: ill, severity: critical}
            exp_annotations:
              description: "Clients send, and nothing is delivered. `relayd status` lists the drops by reason."
  - input_series:
      - {series: 'relayd_dropped_packets_total{instance="ill",reason="queue_full"}', values: 0+6000x90}
      - {series: 'relayd_dropped_packets_total{instance="sound",reason="queue_full"}', values: 0+600x90}
      - {series: 'relayd_derp_sent_packets_total{instance="ill"}', values: 0+60000x90}
      - {series: 'relayd_derp_sent_packets_total{instance="sound"}', values: 0+60000x90}
      - {series: 'relayd_peer_relay_forwarded_packets_total{instance="ill"}', values: 0+0x90}
      - {series: 'relayd_peer_relay_forwarded_packets_total{instance="sound"}', values: 0+0x90}
      - {series: 'relayd_wireguard_forwarded_packets_total{instance="ill"}', values: 0+0x90}
      - {series: 'relayd_wireguard_forwarded_packets_total{instance="sound"}', values: 0+0x90}
      - {series: 'relayd_wireguard_hub_forwarded_packets_total{instance="ill"}', values: 0+0x90}
      - {series: 'relayd_wireguard_hub_forwarded_packets_total{instance="sound"}', values: 0+0x90}
    interval: 1m
    alert_rule_test:
      - alertname: RelaydDropsPackets
        eval_time: 80m
        exp_alerts:
          - exp_labels: {instance: ill, severity: warning}
            exp_annotations:
              description: "Over 2% of packets are lost to full queues or buffers. Look for slow receivers, and at CPU and UDP buffers."
  - input_series:
      - {series: 'relayd_certificate_days_left{instance="ill"}', values: 1+0x90}
      - {series: 'relayd_certificate_days_left{instance="sound"}', values: 3+0x90}
    interval: 1m
    alert_rule_test:
      - alertname: RelaydCertificateExpires
        eval_time: 80m
        exp_alerts:
          - exp_labels: {instance: ill, severity: critical}
            exp_annotations:
              description: "Clients will refuse DERP within a day and a half. The log says why renewal fails."
  - input_series:
      - {series: 'relayd_certificate_days_left{instance="ill"}', values: 11 9+0x90}
      - {series: 'relayd_certificate_days_left{instance="sound"}', values: 3+0x90}
    interval: 1m
    alert_rule_test:
      - alertname: RelaydCertificateNotRenewed
        eval_time: 80m
        exp_alerts:
          - exp_labels: {instance: ill, severity: warning}
            exp_annotations:
              description: "Under ten days are left. Renew the certificate."
  - input_series:
      - {series: 'relayd_mesh_links{instance="ill",state="down"}', values: 1+0x90}
      - {series: 'relayd_mesh_links{instance="sound",state="down"}', values: 0+0x90}
    interval: 1m
    alert_rule_test:
      - alertname: RelaydMeshLinkDown
        eval_time: 80m
        exp_alerts:
          - exp_labels: {instance: ill, state: down, severity: warning}
            exp_annotations:
              description: "Clients of different servers cannot reach each other. `relayd doctor` gives the cause."
  - input_series:
      - {series: 'relayd_problems{instance="ill",kind="region_split"}', values: 1+0x90}
      - {series: 'relayd_problems{instance="sound",kind="region_split"}', values: 0+0x90}
    interval: 1m
    alert_rule_test:
      - alertname: RelaydRegionSplit
        eval_time: 80m
        exp_alerts:
          - exp_labels: {instance: ill, kind: region_split, severity: critical}
            exp_annotations:
              description: "The mesh lacks a server of the region. `relayd status` says which, and the fix."
  - input_series:
      - {series: 'relayd_problems{instance="ill",kind="database_unreachable"}', values: 1+0x90}
      - {series: 'relayd_problems{instance="sound",kind="database_unreachable"}', values: 0+0x90}
    interval: 1m
    alert_rule_test:
      - alertname: RelaydDatabaseUnreachable
        eval_time: 80m
        exp_alerts:
          - exp_labels: {instance: ill, kind: database_unreachable, severity: warning}
            exp_annotations:
              description: "Kicks and usage are not shared. `relayd status` gives the cause."
  - input_series:
      - {series: 'relayd_tailnets{instance="ill",state="connecting"}', values: 1+0x90}
      - {series: 'relayd_tailnets{instance="sound",state="connecting"}', values: 0+0x90}
      - {series: 'relayd_tailnets{instance="ill",state="connected"}', values: 0+0x90}
      - {series: 'relayd_tailnets{instance="sound",state="connected"}', values: 1+0x90}
    interval: 1m
    alert_rule_test:
      - alertname: RelaydTailnetNotConnected
        eval_time: 80m
        exp_alerts:
          - exp_labels: {instance: ill, severity: warning}
            exp_annotations:
              description: "New nodes are not admitted, and removed ones stay. `relayd doctor` gives the cause."
  - input_series:
      - {series: 'relayd_admission_checks_total{instance="ill",source="verify_url",outcome="unavailable"}', values: 0+1x90}
      - {series: 'relayd_admission_checks_total{instance="sound",source="verify_url",outcome="unavailable"}', values: 7+0x90}
      - {series: 'relayd_admission_checks_total{instance="ill",source="verify_url",outcome="denied"}', values: 0+0x90}
      - {series: 'relayd_admission_checks_total{instance="sound",source="verify_url",outcome="denied"}', values: 0+9x90}
    interval: 1m
    alert_rule_test:
      - alertname: RelaydVerifierDown
        eval_time: 80m
        exp_alerts:
          - exp_labels: {instance: ill, source: verify_url, severity: warning}
            exp_annotations:
              description: "The source verify_url gives no answers. Check the verify URL or tailscaled."
  - input_series:
      - {series: 'relayd_monthly_usage_bytes{instance="ill"}', values: 95+0x90}
      - {series: 'relayd_monthly_usage_bytes{instance="sound"}', values: 85+0x90}
      - {series: 'relayd_monthly_quota_bytes{instance="ill"}', values: 100+0x90}
      - {series: 'relayd_monthly_quota_bytes{instance="sound"}', values: 100+0x90}
    interval: 1m
    alert_rule_test:
      - alertname: RelaydQuotaNearlyUsed
        eval_time: 80m
        exp_alerts:
          - exp_labels: {instance: ill, severity: warning}
            exp_annotations:
              description: "Over 90% of a monthly quota is used. Raise it and send SIGHUP, or traffic will stop."
  - input_series:
      - {series: 'relayd_tenant_monthly_usage_bytes{instance="ill",tenant="lab"}', values: 95+0x90}
      - {series: 'relayd_tenant_monthly_usage_bytes{instance="sound",tenant="lab"}', values: 85+0x90}
      - {series: 'relayd_tenant_monthly_quota_bytes{instance="ill",tenant="lab"}', values: 100+0x90}
      - {series: 'relayd_tenant_monthly_quota_bytes{instance="sound",tenant="lab"}', values: 100+0x90}
    interval: 1m
    alert_rule_test:
      - alertname: RelaydQuotaNearlyUsed
        eval_time: 80m
        exp_alerts:
          - exp_labels: {instance: ill, tenant: lab, severity: warning}
            exp_annotations:
              description: "Over 90% of a monthly quota is used. Raise it and send SIGHUP, or traffic will stop."
  - input_series:
      - {series: 'relayd_limit_monthly_usage_bytes{instance="ill",limit="2"}', values: 95+0x90}
      - {series: 'relayd_limit_monthly_usage_bytes{instance="sound",limit="2"}', values: 85+0x90}
      - {series: 'relayd_limit_monthly_quota_bytes{instance="ill",limit="2"}', values: 100+0x90}
      - {series: 'relayd_limit_monthly_quota_bytes{instance="sound",limit="2"}', values: 100+0x90}
    interval: 1m
    alert_rule_test:
      - alertname: RelaydLimitNearlyUsed
        eval_time: 80m
        exp_alerts:
          - exp_labels: {instance: ill, limit: 2, severity: warning}
            exp_annotations:
              description: "Over 90% of the quota of limit 2 is used. `relayd status` says whose it is."
  - input_series:
      - {series: 'relayd_usage_save_failures_total{instance="ill"}', values: 0+1x90}
      - {series: 'relayd_usage_save_failures_total{instance="sound"}', values: 3+0x90}
    interval: 1m
    alert_rule_test:
      - alertname: RelaydUsageNotStored
        eval_time: 80m
        exp_alerts:
          - exp_labels: {instance: ill, severity: warning}
            exp_annotations:
              description: "The state directory cannot be written. Check the disk."
  - input_series:
      - {series: 'relayd_open_files{instance="ill"}', values: 900+0x90}
      - {series: 'relayd_open_files{instance="sound"}', values: 700+0x90}
      - {series: 'relayd_open_files_limit{instance="ill"}', values: 1000+0x90}
      - {series: 'relayd_open_files_limit{instance="sound"}', values: 1000+0x90}
    interval: 1m
    alert_rule_test:
      - alertname: RelaydShortOfFiles
        eval_time: 80m
        exp_alerts:
          - exp_labels: {instance: ill, severity: warning}
            exp_annotations:
              description: "New clients will soon have to wait. Raise the open-file limit."
  - input_series:
      - {series: 'relayd_problems{instance="ill",kind="no_grant"}', values: 1+0x90}
      - {series: 'relayd_problems{instance="sound",kind="no_grant"}', values: 0+0x90}
    interval: 1m
    alert_rule_test:
      - alertname: RelaydProblem
        eval_time: 80m
        exp_alerts:
          - exp_labels: {instance: ill, kind: no_grant, severity: warning}
            exp_annotations:
              description: "The relay reports no_grant. `relayd status` shows what it saw, and the fix."
