# Prometheus alert rules. They expect a scrape job named `couchside`.
# `page` needs someone now, since a patient may be on the couch. `ticket` can wait for the next working day.
groups:
  - name: couchside
    rules:
      - alert: CouchsideUnreachable
        expr: max(up{job="couchside"}) == 0 or absent(up{job="couchside"})
        for: 1m
        labels: {severity: page}
        annotations:
          summary: No metrics. The web service or the database is down, or the token has expired.

      - alert: CouchsideServiceDown
        expr: max by (service) (couchside_service_processes) == 0
        for: 1m
        labels: {severity: page}
        annotations:
          summary: No {{ $labels.service }} process is alive.

      - alert: CouchsideNotReady
        expr: max(couchside_ready) == 0 unless on () couchside_service_processes == 0
        for: 1m
        labels: {severity: page}
        annotations:
          summary: Every service is alive, but they cannot work. /readyz says why.

      - alert: CouchsideIntakeStuck
        expr: max(couchside_intake_delay_seconds) > 60
        labels: {severity: page}
        annotations:
          summary: Received objects are not becoming cases.

      - alert: CouchsideCaseStuck
        expr: max by (state) (couchside_oldest_case_seconds{state=~"queued|running"}) > 120
        labels: {severity: page}
        annotations:
          summary: A case is {{ $labels.state }} two minutes after it got its plan.

      - alert: CouchsideCaseUnattended
        expr: max by (state) (couchside_oldest_case_seconds{state!~"queued|running"}) > 1800
        labels: {severity: ticket}
        annotations:
          summary: A case has needed a person for half an hour ({{ $labels.state }}).

      - alert: CouchsideExportFailing
        expr: max by (destination) (couchside_failed_exports) > 0
        for: 1m
        labels: {severity: page}
        annotations:
          summary: Contours are not reaching {{ $labels.destination }}.

      - alert: CouchsideExportStuck
        expr: max by (destination) (couchside_pending_exports) > 0
        for: 10m
        labels: {severity: ticket}
        annotations:
          summary: Exports to {{ $labels.destination }} have been waiting for ten minutes.

      - alert: CouchsideProblem
        expr: max(couchside_hour_problems) > 0
        labels: {severity: page}
        annotations:
          summary: The queue lists a new problem. Contours that were sent may be void.

      - alert: CouchsideRefusals
        expr: max(couchside_hour_refusals) > 0
        labels: {severity: ticket}
        annotations:
          summary: An object or a sender was refused. The queue's problems say why.

      - alert: CouchsideSlow
        expr: max(couchside_delivery_seconds{share="0.5"}) > 30
        for: 15m
        labels: {severity: ticket}
        annotations:
          summary: Half of the last day's contours took over 30 s to arrive.

      - alert: CouchsideFlagRateHigh
        expr: max by (machine) (couchside_day_flagged_ratio > 0.5 and couchside_day_cases >= 10)
        for: 15m
        labels: {severity: ticket}
        annotations:
          summary: Most of the last day's cases from {{ $labels.machine }} were flagged.

      - alert: CouchsideDiskLow
        expr: min(couchside_disk_free_bytes / couchside_disk_size_bytes) < 0.1
        for: 5m
        labels: {severity: ticket}
        annotations:
          summary: Under a tenth of the data disk is free.

      - alert: CouchsideDiskFull
        expr: max(couchside_disk_full) == 1
        labels: {severity: page}
        annotations:
          summary: The data disk is full, and scans are refused.

      - alert: CouchsideBackupOld
        expr: time() - max(couchside_last_backup_timestamp_seconds) > 36 * 3600
        labels: {severity: ticket}
        annotations:
          summary: No backup has finished for 36 hours.

      - alert: CouchsideFilesDamaged
        expr: max(couchside_last_backup_damaged) > 0
        labels: {severity: ticket}
        annotations:
          summary: The last backup found stored files missing or damaged.

      - alert: CouchsideConstancyFailed
        expr: max(couchside_last_constancy_deviations) > 0
        labels: {severity: page}
        annotations:
          summary: A known case no longer gives its known result.
