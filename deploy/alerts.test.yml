# For `promtool test rules`: each rule is quiet at first, and fires once its figure turns bad.
rule_files: [alerts.yml]
tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="couchside"}', values: 1x9 0x30}
    alert_rule_test:
      - {alertname: CouchsideUnreachable, eval_time: 9m}
      - alertname: CouchsideUnreachable
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: page}
            exp_annotations: {summary: "No metrics. The web service or the database is down, or the token has expired."}
  - interval: 1m
    input_series:
      - {series: 'couchside_service_processes{service="compute"}', values: 2x9 0x30}
      - {series: 'couchside_service_processes{service="web"}', values: 1x40}
    alert_rule_test:
      - {alertname: CouchsideServiceDown, eval_time: 9m}
      - alertname: CouchsideServiceDown
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: page, service: compute}
            exp_annotations: {summary: "No compute process is alive."}
  - interval: 1m
    input_series:
      - {series: 'couchside_ready', values: 0x40}
      - {series: 'couchside_service_processes{service="compute"}', values: 0x9 1x30}
    alert_rule_test:
      - {alertname: CouchsideNotReady, eval_time: 9m}
      - alertname: CouchsideNotReady
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: page}
            exp_annotations: {summary: "Every service is alive, but they cannot work. /readyz says why."}
  - interval: 1m
    input_series:
      - {series: 'couchside_intake_delay_seconds', values: 1x9 61x30}
    alert_rule_test:
      - {alertname: CouchsideIntakeStuck, eval_time: 9m}
      - alertname: CouchsideIntakeStuck
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: page}
            exp_annotations: {summary: "Received objects are not becoming cases."}
  - interval: 1m
    input_series:
      - {series: 'couchside_oldest_case_seconds{state="queued"}', values: 100x9 121x30}
      - {series: 'couchside_oldest_case_seconds{state="failed"}', values: 999x40}
    alert_rule_test:
      - {alertname: CouchsideCaseStuck, eval_time: 9m}
      - alertname: CouchsideCaseStuck
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: page, state: queued}
            exp_annotations: {summary: "A case is queued two minutes after it got its plan."}
  - interval: 1m
    input_series:
      - {series: 'couchside_oldest_case_seconds{state="needs_review"}', values: 600x9 1801x30}
    alert_rule_test:
      - {alertname: CouchsideCaseUnattended, eval_time: 9m}
      - alertname: CouchsideCaseUnattended
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: ticket, state: needs_review}
            exp_annotations: {summary: "A case has needed a person for half an hour (needs_review)."}
  - interval: 1m
    input_series:
      - {series: 'couchside_failed_exports{destination="tps"}', values: 0x8 1 1x30}
    alert_rule_test:
      - {alertname: CouchsideExportFailing, eval_time: 9m}
      - alertname: CouchsideExportFailing
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: page, destination: tps}
            exp_annotations: {summary: "Contours are not reaching tps."}
  - interval: 1m
    input_series:
      - {series: 'couchside_pending_exports{destination="tps"}', values: 1x9 0 1x30}
    alert_rule_test:
      - {alertname: CouchsideExportStuck, eval_time: 9m}
      - alertname: CouchsideExportStuck
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: ticket, destination: tps}
            exp_annotations: {summary: "Exports to tps have been waiting for ten minutes."}
  - interval: 1m
    input_series:
      - {series: 'couchside_hour_problems', values: 0x9 1x30}
    alert_rule_test:
      - {alertname: CouchsideProblem, eval_time: 9m}
      - alertname: CouchsideProblem
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: page}
            exp_annotations: {summary: "The queue lists a new problem. Contours that were sent may be void."}
  - interval: 1m
    input_series:
      - {series: 'couchside_hour_refusals', values: 0x9 1x30}
    alert_rule_test:
      - {alertname: CouchsideRefusals, eval_time: 9m}
      - alertname: CouchsideRefusals
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: ticket}
            exp_annotations: {summary: "An object or a sender was refused. The queue's problems say why."}
  - interval: 1m
    input_series:
      - {series: 'couchside_delivery_seconds{share="0.5"}', values: 5x9 31x30}
      - {series: 'couchside_delivery_seconds{share="0.95"}', values: 99x40}
    alert_rule_test:
      - {alertname: CouchsideSlow, eval_time: 9m}
      - alertname: CouchsideSlow
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: ticket}
            exp_annotations: {summary: "Half of the last day's contours took over 30 s to arrive."}
  - interval: 1m
    input_series:
      - {series: 'couchside_day_flagged_ratio{machine="LINAC1"}', values: 0.2x9 0.6x30}
      - {series: 'couchside_day_cases{machine="LINAC1"}', values: 10x40}
      - {series: 'couchside_day_flagged_ratio{machine="LINAC2"}', values: 1x40}
      - {series: 'couchside_day_cases{machine="LINAC2"}', values: 2x40}
    alert_rule_test:
      - {alertname: CouchsideFlagRateHigh, eval_time: 9m}
      - alertname: CouchsideFlagRateHigh
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: ticket, machine: LINAC1}
            exp_annotations: {summary: "Most of the last day's cases from LINAC1 were flagged."}
  - interval: 1m
    input_series:
      - {series: 'couchside_disk_free_bytes', values: 11x9 9x30}
      - {series: 'couchside_disk_size_bytes', values: 100x40}
    alert_rule_test:
      - {alertname: CouchsideDiskLow, eval_time: 9m}
      - alertname: CouchsideDiskLow
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: ticket}
            exp_annotations: {summary: "Under a tenth of the data disk is free."}
  - interval: 1m
    input_series:
      - {series: 'couchside_disk_full', values: 0x9 1x30}
    alert_rule_test:
      - {alertname: CouchsideDiskFull, eval_time: 9m}
      - alertname: CouchsideDiskFull
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: page}
            exp_annotations: {summary: "The data disk is full, and scans are refused."}
  - interval: 1m
    input_series:
      - {series: 'couchside_last_backup_damaged', values: 0x9 2x30}
    alert_rule_test:
      - {alertname: CouchsideFilesDamaged, eval_time: 9m}
      - alertname: CouchsideFilesDamaged
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: ticket}
            exp_annotations: {summary: "The last backup found stored files missing or damaged."}
  - interval: 1m
    input_series:
      - {series: 'couchside_last_constancy_deviations', values: 0x9 3x30}
    alert_rule_test:
      - {alertname: CouchsideConstancyFailed, eval_time: 9m}
      - alertname: CouchsideConstancyFailed
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: page}
            exp_annotations: {summary: "A known case no longer gives its known result."}
  - interval: 1m  # the test starts at time 0, so this backup is ten minutes short of 36 hours old
    input_series:
      - {series: 'couchside_last_backup_timestamp_seconds', values: -129000+0x40}
    alert_rule_test:
      - {alertname: CouchsideBackupOld, eval_time: 9m}
      - alertname: CouchsideBackupOld
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: ticket}
            exp_annotations: {summary: "No backup has finished for 36 hours."}
  - name: no scrape job at all
    interval: 1m
    alert_rule_test:
      - alertname: CouchsideUnreachable
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: page, job: couchside}
            exp_annotations: {summary: "No metrics. The web service or the database is down, or the token has expired."}
