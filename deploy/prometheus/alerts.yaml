# Needs recording.yaml. docs/runbook.md has an entry for each alert.
#
# An alert about a job is labelled with `namespace` and `run` alone, and its annotations look up cause and culprit.
# As labels, those would start a second alert whenever another node learnt more.
groups:
  - name: mfud.runs.alerts
    interval: 30s
    rules:
      - alert: MfudRegression
        expr: count by (namespace, run) (run:mfud_regression:explained)
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: >-
            {{ $run := printf "{namespace=%q,run=%q}" $labels.namespace $labels.run -}}
            MFU of run {{ $labels.run }} has fallen.
            {{- with print "run:mfud_regression:explained" $run | query }}{{ $seen := (first .).Labels }}
            Cause: {{ $seen.cause }}
            {{- if gt (len .) 1 }}, on {{ len . }} nodes
            {{- else if $seen.instance }},{{ with $seen.rank }} rank {{ . }}{{ end }} on {{ or $seen.node $seen.instance }}
            {{- end }}.
            {{- if eq $seen.cause "unknown" }}
            {{- range print "run:mfud_slowest_rank_lag:ratio_rate5m" $run " > 0.02" | query }}
            The slowest is rank {{ .Labels.rank }} on {{ or .Labels.node .Labels.instance }},
            whose {{ .Labels.part }} time is {{ humanizePercentage .Value }} of a step above its peers'.
            {{- end }}{{ end }}{{ end }}
          runbook: docs/runbook.md#mfudregression

      - alert: MfudLowMfu
        expr: |
          run:mfud_mfu:ratio_rate5m < 0.10
          and run:mfud_connected_ranks:count
          unless on (namespace, run) run:mfud_regression:explained
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: >-
            MFU of run {{ $labels.run }} is {{ humanizePercentage $value }}, under the floor.
            {{- range printf "topk(1, run:mfud_breakdown:ratio{namespace=%q,run=%q,share=~'padding|recomputation|data_wait|throttling'} > 0.05)" $labels.namespace $labels.run | query }}
            The largest measured loss is {{ .Labels.share }}, at {{ humanizePercentage .Value }} of the peak.
            {{- else }} No measured loss explains it.{{ end }}
          runbook: docs/runbook.md#mfudlowmfu

      # The peers of a lost rank stall too, and MfudRankLost names the culprit.
      - alert: MfudStalled
        expr: |
          sum by (namespace, run) (run:mfud_ranks:count{state="stalled"})
          unless on (namespace, run) (run:mfud_ranks:count{state="lost"} and on (namespace, run) run:mfud_coverage:ratio < 1)
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: >-
            {{ $run := printf "namespace=%q,run=%q" $labels.namespace $labels.run -}}
            Run {{ $labels.run }} is stalled. Silent ranks: {{ $value }}
            {{- range printf "run:mfud_world_size:max{%s}" $run | query }} of {{ .Value }}{{ end }}
            {{- with printf "run_rank:mfud_rank_state:current{%s,state='stalled'} and on () run:mfud_ranks:count{%s,state=~'training|paused'}" $run $run | query }}
            {{- with sortByLabel "rank" . | first }}, such as rank {{ .Labels.rank }} on {{ or .Labels.node .Labels.instance }}{{ end }}
            {{- end }}.
            {{- with printf "last_over_time(instance_run:mfud_connected_ranks:count{%s}[1h]) > 0 unless instance_run:mfud_connected_ranks:count and on () run:mfud_coverage:ratio{%s} < 1" $run $run | query }}
            {{- with sortByLabel "instance" . | first }} Nothing is heard from {{ or .Labels.node .Labels.instance }}.{{ end }}
            {{- end }}
          runbook: docs/runbook.md#mfudstalled

      # Full coverage means that the job has restarted without the lost ranks.
      - alert: MfudRankLost
        expr: sum by (namespace, run) (run:mfud_ranks:count{state="lost"}) unless run:mfud_coverage:ratio == 1
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: >-
            Run {{ $labels.run }} has lost ranks that did not finish: {{ $value }}
            {{- with printf "run_rank:mfud_rank_state:current{namespace=%q,run=%q,state='lost'}" $labels.namespace $labels.run | query }}
            {{- with sortByLabel "rank" . | first }}, such as rank {{ .Labels.rank }} on {{ or .Labels.node .Labels.instance }}{{ end }}
            {{- end }}.
          runbook: docs/runbook.md#mfudranklost

      # Ranks join one by one, so this waits for a first window. It also gives way to the alerts that say more.
      - alert: MfudCoverageIncomplete
        expr: |
          run:mfud_coverage:ratio < 1
          and run:mfud_connected_ranks:count
          and on (namespace, run) mfud_step
          unless on (namespace, run) run:mfud_ranks:count{state=~"lost|stalled"}
          unless on (namespace, run) instance_run:mfud_daemon:down
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: >-
            Only {{ humanizePercentage $value }} of the ranks of run {{ $labels.run }} report, so its MFU is withheld.
            {{- with printf "last_over_time(instance_run:mfud_connected_ranks:count{namespace=%q,run=%q}[1h]) > 0 unless instance_run:mfud_connected_ranks:count" $labels.namespace $labels.run | query }}
            {{- with sortByLabel "instance" . | first }} Nothing is heard from {{ or .Labels.node .Labels.instance }}.{{ end }}
            {{- else }} The others have not been seen in the last hour.{{ end }}
          runbook: docs/runbook.md#mfudcoverageincomplete

      - alert: MfudLowGoodput
        expr: |
          avg_over_time(run:mfud_goodput:ratio_rate5m[1h]) < 0.5
          and run:mfud_world_size:max offset 1h
          and run:mfud_connected_ranks:count
          unless on (namespace, run) run:mfud_ranks:count{state=~"stalled|finished"}
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: >-
            Run {{ $labels.run }} trained for {{ humanizePercentage $value }} of the last hour.
            {{- range printf "topk(1, avg_over_time(run_phase:mfud_time:ratio_rate5m{namespace=%q,run=%q,phase!='train'}[1h]) > 0.05)" $labels.namespace $labels.run | query }}
            The longest other phase is {{ .Labels.phase }}.
            {{- else }} The rest was not reported: a hang, a restart on other nodes, or a pause that still lasts.{{ end }}
          runbook: docs/runbook.md#mfudlowgoodput

      - alert: MfudImplausibleMfu
        expr: |
          count by (namespace, run) (mfud_mfu_implausible == 1 or mfud_mfu_exceeds_ofu == 1)
          and run:mfud_connected_ranks:count
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: >-
            {{ $run := printf "{namespace=%q,run=%q}" $labels.namespace $labels.run -}}
            MFU of run {{ $labels.run }} is above
            {{ if print "mfud_mfu_implausible" $run " == 1" | query }}100%{{ else }}what the devices' counters allow{{ end }},
            so the FLOP count, the token count or the peak is wrong.
          runbook: docs/runbook.md#mfudimplausiblemfu

      # A node that holds only middle stages of a pipeline has no tokens, and needs no MFU of its own.
      - alert: MfudMfuUnavailable
        expr: |
          count by (namespace, run) (
            mfud_mfu_unavailable{reason!~"warmup|stalled"}
            unless on (namespace, instance, run) (
              mfud_mfu_unavailable{reason="no_tokens"}
              and on (namespace, run) (mfud_mfu_ratio or mfud_mfu_unavailable{reason=~"warmup|stalled"})
            )
          )
          and run:mfud_connected_ranks:count
        for: 10m
        labels:
          severity: info
        annotations:
          summary: >-
            Run {{ $labels.run }} has no MFU
            {{- with printf "mfud_mfu_unavailable{namespace=%q,run=%q,reason!~'warmup|stalled|no_tokens'}" $labels.namespace $labels.run | query }}
            {{- with sortByLabel "instance" . | first }} on {{ or .Labels.node .Labels.instance }}. Cause: {{ .Labels.reason }}.{{ end }}
            {{- else }}. Cause: no_tokens.{{ end }}
          runbook: docs/runbook.md#mfudmfuunavailable

      # Where a node has died and the job hangs, MfudStalled has named it already.
      - alert: MfudDaemonDown
        expr: |
          count by (namespace, run) (instance_run:mfud_daemon:down)
          unless on (namespace, run) run:mfud_ranks:count{state=~"lost|stalled"}
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: >-
            Daemons that do not answer{{ with $labels.run }} for run {{ . }}{{ end }}: {{ $value }}
            {{- with printf "instance_run:mfud_daemon:down{namespace=%q,run=%q}" $labels.namespace $labels.run | query }}
            {{- with sortByLabel "instance" . | first }}, such as the one on {{ or .Labels.node .Labels.instance }}{{ end }}
            {{- end }}.
          runbook: docs/runbook.md#mfuddaemondown

  # These read one daemon's series at a time. A fault of a device is one alert per device, since each needs a repair.
  # What tends to hit all nodes at once is one alert per run or namespace.
  - name: mfud.nodes.alerts
    interval: 30s
    rules:
      # The power cap is left out: a well-fed GPU runs at it.
      - alert: MfudDeviceThrottled
        expr: |
          max without (reason) (
            avg_over_time(mfud_device_throttled{reason=~"sw_thermal|hw_thermal|hw_slowdown|power_brake"}[5m])
          ) > 0.2
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: >-
            {{ $device := printf "namespace=%q,instance=%q,device=%q" $labels.namespace $labels.instance $labels.device -}}
            Device {{ $labels.device }} on {{ or $labels.node $labels.instance }}
            {{- range printf "mfud_rank_info{%s}" $device | query }} (run {{ .Labels.run }}, rank {{ .Labels.rank }}){{ end }}
            is throttled {{ humanizePercentage $value }} of the time. Cause:
            {{- range printf "avg_over_time(mfud_device_throttled{%s,reason=~'.*thermal|hw_slowdown|power_brake'}[5m]) > 0.2" $device | query | sortByLabel "reason" }}
            {{ .Labels.reason }}{{ end }}.
          runbook: docs/runbook.md#mfuddevicethrottled

      # A sidecar sees other tenants' GPUs too, so where ranks name their devices, only those count.
      - alert: MfudDeviceMemoryNearlyFull
        expr: |
          max by (namespace, run) (
            max by (namespace, instance, device) (mfud_device_memory_used_ratio > 0.95)
            * on (namespace, instance, device) group_right () mfud_rank_info
            or (mfud_device_memory_used_ratio > 0.95 unless on (namespace, instance) mfud_rank_info{device!=""})
          )
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: >-
            Device memory{{ with $labels.run }} of run {{ . }}{{ end }} is {{ humanizePercentage $value }} full
            {{- $full := printf "(mfud_device_memory_used_ratio{namespace=%q} > 0.95)" $labels.namespace }}
            {{- $ranks := printf "mfud_rank_info{namespace=%q,run=%q}" $labels.namespace $labels.run }}
            {{- $own := print " and on (instance, device) " $ranks }}
            {{- if not $labels.run }}{{ $own = " unless on (namespace, instance) mfud_rank_info{device!=''}" }}{{ end }}
            {{- range print "topk(1, " $full $own ")" | query }}
            on device {{ .Labels.device }} of {{ or .Labels.node .Labels.instance }}
            {{- end }}.
          runbook: docs/runbook.md#mfuddevicememorynearlyfull

      # An Xid often ends the job and its sidecar, so the summary looks back as far as the alert does.
      - alert: MfudXid
        expr: increase(mfud_device_xid_events_total[15m]) > 0
        labels:
          severity: critical
        annotations:
          summary: >-
            {{ $device := printf "{namespace=%q,instance=%q,device=%q}" $labels.namespace $labels.instance $labels.device -}}
            Device {{ $labels.device }} on {{ or $labels.node $labels.instance }}
            {{- range print "last_over_time(mfud_rank_info" $device "[15m])" | query }} (run {{ .Labels.run }}, rank {{ .Labels.rank }}){{ end }}
            has reported Xid
            {{- range print "last_over_time(mfud_device_xid_errors_total" $device "[15m]) unless last_over_time(mfud_device_xid_errors_total" $device "[15m]) == mfud_device_xid_errors_total offset 15m" | query | sortByLabel "xid" }}
            {{ .Labels.xid }}{{ end }}.
          runbook: docs/runbook.md#mfudxid

      - alert: MfudUncorrectedEcc
        expr: |
          sum without (kind) (increase(mfud_device_ecc_errors_total{kind="uncorrected"}[15m])) > 0
          or sum without (kind, memory) (increase(mfud_neuron_ecc_errors_total{kind="uncorrected"}[15m])) > 0
        labels:
          severity: critical
        annotations:
          summary: >-
            {{ $device := printf "namespace=%q,instance=%q" $labels.namespace $labels.instance -}}
            {{ with $labels.device }}{{ $device = printf "%s,device=%q" $device . }}Device {{ . }}{{ else }}Neuron chip {{ $labels.chip }}{{ end }}
            on {{ or $labels.node $labels.instance }}
            {{- range printf "group by (run) (last_over_time(mfud_rank_info{%s}[15m]))" $device | query }} (run {{ .Labels.run }}){{ end }}
            has uncorrected ECC errors.
          runbook: docs/runbook.md#mfuduncorrectedecc

      - alert: MfudDeviceLost
        expr: max_over_time(mfud_device_up[1m]) == 0
        labels:
          severity: critical
        annotations:
          summary: >-
            Device {{ $labels.device }} on {{ or $labels.node $labels.instance }}
            {{- range printf "last_over_time(mfud_rank_info{namespace=%q,instance=%q,device=%q}[15m])" $labels.namespace $labels.instance $labels.device | query }} (run {{ .Labels.run }}, rank {{ .Labels.rank }}){{ end }}
            no longer answers.
          runbook: docs/runbook.md#mfuddevicelost

      - alert: MfudDiskNearlyFull
        expr: min by (namespace, folder) (mfud_disk_free_bytes / mfud_disk_size_bytes) < 0.05
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: >-
            The disk of {{ $labels.folder }} has {{ humanizePercentage $value }} left
            {{- range printf "bottomk(1, mfud_disk_free_bytes{namespace=%q,folder=%q} / mfud_disk_size_bytes)" $labels.namespace $labels.folder | query }}
            on {{ or .Labels.node .Labels.instance }}
            {{- range printf "mfud_world_size{namespace=%q,instance=%q}" $labels.namespace .Labels.instance | query }} (run {{ .Labels.run }}){{ end }}
            {{- end }}.
          runbook: docs/runbook.md#mfuddisknearlyfull

      - alert: MfudSourceDown
        expr: |
          count by (namespace, source) (
            mfud_source_up == 0
            unless mfud_source_absent == 1
            unless (mfud_source_up{source="nvml"} and on (namespace, instance) mfud_device_up == 0)
          )
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: >-
            Nodes that cannot read {{ $labels.source }}: {{ $value }}
            {{- with printf "mfud_source_up{namespace=%q,source=%q} == 0 unless mfud_source_absent == 1" $labels.namespace $labels.source | query }}
            {{- with sortByLabel "instance" . | first }}, such as {{ or .Labels.node .Labels.instance }}
            {{- range printf "mfud_world_size{namespace=%q,instance=%q}" $labels.namespace .Labels.instance | query }} (run {{ .Labels.run }}){{ end }}
            {{- end }}{{ end }}.
          runbook: docs/runbook.md#mfudsourcedown

      - alert: MfudSinkDown
        expr: count by (namespace, sink) (mfud_sink_up == 0)
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: >-
            Nodes that cannot export to {{ $labels.sink }}: {{ $value }}
            {{- with printf "mfud_sink_up{namespace=%q,sink=%q} == 0" $labels.namespace $labels.sink | query }}
            {{- with sortByLabel "instance" . | first }}, such as {{ or .Labels.node .Labels.instance }}
            {{- range printf "mfud_world_size{namespace=%q,instance=%q}" $labels.namespace .Labels.instance | query }} (run {{ .Labels.run }}){{ end }}
            {{- end }}{{ end }}.
          runbook: docs/runbook.md#mfudsinkdown
