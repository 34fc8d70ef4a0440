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
            MFU of run {{ $labels.run }} has fallen
            {{- range print "round(run:mfud_regression:mfu_before" $run ", 0.001)" | query }} from {{ humanizePercentage .Value }}{{ end }}
            {{- range print "round(avg_over_time(run:mfud_regression:mfu_after" $run "[2m]), 0.001)" | query }} to {{ humanizePercentage .Value }}{{ end }}.
            {{- with print "run:mfud_regression:explained" $run | query }}{{ $seen := (first .).Labels }}
            Cause: {{ $seen.cause }}
            {{- if gt (len .) 1 }}, on {{ len . }} nodes
            {{- else if $seen.instance }},{{ with $seen.rank }} rank {{ . }}{{ end }} on {{ or $seen.node $seen.instance }}
            {{- end }}.
            {{- if eq $seen.cause "unknown" "backward" "forward" }}
            {{- range print "run:mfud_slowest_rank_lag:ratio_rate5m" $run " > 0.02" | query }}
            The slowest is rank {{ .Labels.rank }} on {{ or .Labels.node .Labels.instance }},
            whose {{ .Labels.part }} time is {{ humanizePercentage .Value }} of a step above its peers'.
            {{- end }}{{ end }}{{ end }}
            {{- with printf "run_device:mfud_fault:info{namespace=%q,run=%q,fault='throttled'}" $labels.namespace $labels.run | query }}
            {{- with sortByLabel "uuid" . | first }} Device {{ .Labels.device }} on {{ or .Labels.node .Labels.instance }} is throttled.{{ end }}
            {{- end }}
          runbook: docs/runbook.md#mfudregression
          dashboard: "/d/mfud-run?var-namespace={{ urlquery $labels.namespace }}&var-run={{ urlquery $labels.run }}"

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
          dashboard: "/d/mfud-run?var-namespace={{ urlquery $labels.namespace }}&var-run={{ urlquery $labels.run }}"

      # The peers of a lost rank stall too, and MfudRankLost names the culprit. A hang that ends in a time-out stays this alert.
      - alert: MfudStalled
        expr: |
          sum by (namespace, run) (run:mfud_ranks:count{state="stalled"}) unless run:mfud_lost_ranks:count
          or (
            (run:mfud_lost_ranks:count or sum by (namespace, run) (run:mfud_ranks:count{state="lost"}))
            and on (namespace, run) ALERTS{alertname="MfudStalled", alertstate="firing"}
            unless run:mfud_coverage:ratio == 1
          )
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: >-
            {{ $run := printf "namespace=%q,run=%q" $labels.namespace $labels.run -}}
            Run {{ $labels.run }}
            {{ if printf "run:mfud_lost_ranks:count{%s}" $run | query }}stalled, and then lost ranks:{{ else }}is stalled. Silent ranks:{{ end }}
            {{ $value }}
            {{- range printf "last_over_time(run:mfud_world_size:max{%s}[1h])" $run | query }} of {{ .Value }}{{ end }}
            {{- with printf "run:mfud_stall_culprit:info{%s}" $run | query }}{{ with first . }}.
            The culprit is rank {{ .Labels.rank }} on {{ or .Labels.node .Labels.instance }}{{ with .Labels.part }}, in {{ . }}{{ end }}{{ end }}
            {{- else }}
            {{- with printf "run_rank:mfud_rank_state:current{%s,state='stalled'} and on () run:mfud_ranks:count{%s,state=~'training|paused'}" $run $run | query }}
            {{- with sortByLabel "rank" . | first }}, such as rank {{ .Labels.rank }} on {{ or .Labels.node .Labels.instance }}{{ end }}
            {{- end }}{{ end }}.
            {{- range printf "bottomk(1, run:mfud_silent_node:time{%s})" $run | query }} Nothing is heard from {{ or .Labels.node .Labels.instance }}.{{ end }}
          runbook: docs/runbook.md#mfudstalled
          dashboard: "/d/mfud-run?var-namespace={{ urlquery $labels.namespace }}&var-run={{ urlquery $labels.run }}"

      # An exception, a device's fault, or peers that hang on, page at once. Ranks that were only killed may have been
      # preempted, so their job has 10 minutes to come back.
      - alert: MfudRankLost
        expr: |
          (
            run:mfud_lost_ranks:count and on (namespace, run) (
              run:mfud_first_failure:time{exception!~"|SignalException|KeyboardInterrupt"}
              or run:mfud_ranks:count{state="stalled"}
              or run_device:mfud_fault:info{fault!="throttled"}
              or ALERTS{alertname="MfudRankLost", alertstate="firing"}
            )
            or run:mfud_lost_ranks:count unless max_over_time(run:mfud_coverage:ratio[10m]) == 1
          )
          unless on (namespace, run) ALERTS{alertname="MfudStalled", alertstate="firing"}
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: >-
            {{ $run := printf "namespace=%q,run=%q" $labels.namespace $labels.run -}}
            Run {{ $labels.run }} has lost ranks that did not finish: {{ $value }}.
            {{- with printf "run:mfud_stall_culprit:info{%s}" $run | query }}{{ with first . }}
            It had stalled, and the culprit was rank {{ .Labels.rank }} on {{ or .Labels.node .Labels.instance }}.{{ end }}
            {{- else }}{{ range printf "run:mfud_first_failure:time{%s}" $run | query }}
            {{- if .Labels.rank }}
            The first was rank {{ .Labels.rank }} on {{ or .Labels.node .Labels.instance }}{{ with .Labels.exception }}, with {{ . }}{{ end }}.
            {{- else }} Before that, {{ or .Labels.node .Labels.instance }} fell silent.{{ end }}
            {{- end }}{{ end }}
            {{- range printf "topk(3, run_device:mfud_fault:fatal{%s})" $run | query | sortByLabel "fault" }}
            Device {{ .Labels.device }} on {{ or .Labels.node .Labels.instance }}
            {{ if eq .Labels.fault "ecc" }}has uncorrected ECC errors{{ else if eq .Labels.fault "lost" }}no longer answers{{ else }}has reported Xid
            {{- $codes := printf "mfud_device_xid_errors_total{namespace=%q,instance=%q,device=%q}" .Labels.namespace .Labels.instance .Labels.device }}
            {{- range print "last_over_time(" $codes "[1h]) unless last_over_time(" $codes "[1h]) == " $codes " offset 1h" | query | sortByLabel "xid" }}
            {{ .Labels.xid }}{{ end }}{{ end }}.
            {{- end }}
          runbook: docs/runbook.md#mfudranklost
          dashboard: "/d/mfud-run?var-namespace={{ urlquery $labels.namespace }}&var-run={{ urlquery $labels.run }}"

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
          dashboard: "/d/mfud-run?var-namespace={{ urlquery $labels.namespace }}&var-run={{ urlquery $labels.run }}"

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
          dashboard: "/d/mfud-run?var-namespace={{ urlquery $labels.namespace }}&var-run={{ urlquery $labels.run }}"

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
          dashboard: "/d/mfud-run?var-namespace={{ urlquery $labels.namespace }}&var-run={{ urlquery $labels.run }}"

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
          dashboard: "/d/mfud-run?var-namespace={{ urlquery $labels.namespace }}&var-run={{ urlquery $labels.run }}"

      # Where a node has died and the job hangs, MfudStalled has named it already.
      - alert: MfudDaemonDown
        expr: |
          count by (namespace, run) (instance_run:mfud_daemon:down)
          unless on (namespace, run) (run:mfud_ranks:count{state=~"lost|stalled"} or run:mfud_lost_ranks:count)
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
          dashboard: /d/mfud-fleet

      # A fault of a device is one alert per device, since each needs a repair. It has the `run` that is on it, if any.
      # Where heat slows that run, MfudRegression names the device, and where a fault ends it, MfudRankLost does.
      - alert: MfudDeviceThrottled
        expr: |
          max without (fault) (run_device:mfud_fault:info{fault="throttled"})
          unless on (namespace, run) run:mfud_regression:explained
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: >-
            {{ $device := printf "{instance=%q,namespace=%q,device=%q}" $labels.instance $labels.namespace $labels.device -}}
            {{ with $labels.uuid }}{{ $device = printf "{uuid=%q}" . }}{{ end -}}
            Device {{ $labels.device }} on {{ or $labels.node $labels.instance }}
            {{- with $labels.run }} (run {{ . }}
            {{- range printf "group by (rank) (last_over_time(mfud_rank_info{namespace=%q,instance=%q,run=%q,device=%q}[15m]))" $labels.namespace $labels.instance . $labels.device | query }}, rank {{ .Labels.rank }}{{ end }})
            {{- end }}
            is throttled {{ humanizePercentage $value }} of the time. Cause:
            {{- range print "group by (reason) (instance_device:mfud_throttled:avg5m" $device ")" | query | sortByLabel "reason" }}
            {{ .Labels.reason }}{{ end }}.
          runbook: docs/runbook.md#mfuddevicethrottled
          dashboard: "/d/mfud-devices?{{ with $labels.node }}var-node={{ urlquery . }}&{{ end }}{{ with $labels.instance }}var-instance={{ urlquery . }}{{ end }}"

      # An Xid often ends the job and its sidecar, so the summary looks back as far as the alert does.
      # An uncorrected ECC error raises an Xid too.
      - alert: MfudXid
        expr: |
          max without (fault) (run_device:mfud_fault:info{fault="xid"})
          unless max without (fault) (run_device:mfud_fault:fatal)
          unless max without (fault) (run_device:mfud_fault:info{fault="ecc"})
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: >-
            {{ $device := printf "{instance=%q,namespace=%q,device=%q}" $labels.instance $labels.namespace $labels.device -}}
            {{ with $labels.uuid }}{{ $device = printf "{uuid=%q}" . }}{{ end -}}
            Device {{ $labels.device }} on {{ or $labels.node $labels.instance }}
            {{- with $labels.run }} (run {{ . }}
            {{- range printf "group by (rank) (last_over_time(mfud_rank_info{namespace=%q,instance=%q,run=%q,device=%q}[15m]))" $labels.namespace $labels.instance . $labels.device | query }}, rank {{ .Labels.rank }}{{ end }})
            {{- end }}
            has reported Xid
            {{- range print "group by (xid) (last_over_time(mfud_device_xid_errors_total" $device "[15m]) unless last_over_time(mfud_device_xid_errors_total" $device "[15m]) == mfud_device_xid_errors_total offset 15m)" | query | sortByLabel "xid" }}
            {{ .Labels.xid }}{{ end }}.
          runbook: docs/runbook.md#mfudxid
          dashboard: "/d/mfud-devices?{{ with $labels.node }}var-node={{ urlquery . }}&{{ end }}{{ with $labels.instance }}var-instance={{ urlquery . }}{{ end }}"

      # The wait lets the owner's sidecar see what a neighbour's saw first.
      - alert: MfudUncorrectedEcc
        expr: |
          max without (fault) (run_device:mfud_fault:info{fault="ecc"})
          unless max without (fault) (run_device:mfud_fault:fatal)
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: >-
            {{ with $labels.device }}Device {{ . }}{{ else }}Neuron chip {{ $labels.chip }}{{ end }}
            on {{ or $labels.node $labels.instance }}
            {{- if $labels.device }}{{ with $labels.run }} (run {{ . }}){{ end }}{{ else }}
            {{- range printf "group by (run) (last_over_time(mfud_world_size{namespace=%q,instance=%q}[15m]))" $labels.namespace $labels.instance | query }} (run {{ .Labels.run }}){{ end }}
            {{- end }}
            has uncorrected ECC errors.
          runbook: docs/runbook.md#mfuduncorrectedecc
          dashboard: "/d/mfud-devices?{{ with $labels.node }}var-node={{ urlquery . }}&{{ end }}{{ with $labels.instance }}var-instance={{ urlquery . }}{{ end }}"

      - alert: MfudDeviceLost
        expr: |
          max without (fault) (run_device:mfud_fault:info{fault="lost"})
          unless max without (fault) (run_device:mfud_fault:fatal)
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: >-
            Device {{ $labels.device }} on {{ or $labels.node $labels.instance }}
            {{- with $labels.run }} (run {{ . }}
            {{- range printf "group by (rank) (last_over_time(mfud_rank_info{namespace=%q,instance=%q,run=%q,device=%q}[15m]))" $labels.namespace $labels.instance . $labels.device | query }}, rank {{ .Labels.rank }}{{ end }})
            {{- end }}
            no longer answers.
          runbook: docs/runbook.md#mfuddevicelost
          dashboard: "/d/mfud-devices?{{ with $labels.node }}var-node={{ urlquery . }}&{{ end }}{{ with $labels.instance }}var-instance={{ urlquery . }}{{ end }}"

  # These read one daemon's series at a time. What tends to hit all nodes at once is one alert per run or namespace.
  - name: mfud.nodes.alerts
    interval: 30s
    rules:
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
          dashboard: /d/mfud-fleet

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
          dashboard: /d/mfud-fleet

      - alert: MfudSourceDown
        expr: |
          count by (namespace, source) (
            mfud_source_up == 0
            unless mfud_source_absent == 1
            unless (mfud_source_up{source=~"nvml|amdgpu"} and on (namespace, instance) mfud_device_up == 0)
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
          dashboard: /d/mfud-fleet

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
          dashboard: /d/mfud-fleet
