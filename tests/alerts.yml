# `promtool test rules tests/alerts.yml`
rule_files: [../config/alerts.yml]
tests:
  - interval: 1m
    input_series:
      - {series: 'relayd_derp_received_packets_total{instance="dead"}', values: 0+600x40}
      - {series: 'relayd_derp_sent_packets_total{instance="dead"}', values: 0+0x40}
      - {series: 'relayd_derp_received_packets_total{instance="sound"}', values: 0+600x40}
      - {series: 'relayd_derp_sent_packets_total{instance="sound"}', values: 0+600x40}
      - {series: 'relayd_certificate_days_left{instance="six-day certificate"}', values: 3+0x90}
      - {series: 'relayd_certificate_days_left{instance="overdue"}', values: 11 9+0x90}
    alert_rule_test:
      - eval_time: 30m
        alertname: RelaydCarriesNothing
        exp_alerts:
          - exp_labels: {instance: dead, severity: critical}
            exp_annotations:
              description: "Clients send, and nothing is delivered. `relayd status` lists the drops by reason."
      - eval_time: 80m
        alertname: RelaydCertificateNotRenewed
        exp_alerts:
          - exp_labels: {instance: overdue, severity: warning}
            exp_annotations:
              description: "Under ten days are left. Renew the certificate."
