# Figures of whole jobs. A job is a `namespace` and a `run`; a daemon is a `namespace` and an `instance`.
# Outside Kubernetes there is no namespace, and the rules work the same.
groups:
  # Each of these reads one daemon's series at a time, so the group can run on a shard.
  - name: mfud.nodes.rules
    interval: 30s
    rules:
      # A sidecar exits one scrape after its trainer, so how a rank ended is kept for a while.
      - record: instance_rank:mfud_rank_state:current
        expr: |
          mfud_rank_state == 1
          or ignoring (state) last_over_time(mfud_rank_state{state=~"finished|lost"}[5m]) == 1

      - record: instance_run:mfud_connected_ranks:count
        expr: |
          count without (rank, state) (instance_rank:mfud_rank_state:current{state=~"training|paused|stalled"})
          or 0 * count without (rank, state) (instance_rank:mfud_rank_state:current)

      - record: instance_run:mfud_ranks:count
        expr: count without (rank) (mfud_rank_devices)

      - record: instance_run:mfud_rank_devices:sum
        expr: sum without (rank) (mfud_rank_devices)

      - record: instance_run:mfud_rank_peak_flops_per_second:sum
        expr: sum without (rank) (mfud_rank_peak_flops_per_second)

      # How much of the range a rank's reports cover: less where its daemon is new, or was down.
      - record: instance_rank:mfud_reported_seconds:rate5m
        expr: |
          sum without (phase) (rate(mfud_time_seconds_total[5m])) > 0
          and ignoring (state) instance_rank:mfud_rank_state:current{state!="lost"}

      # Per reported second, so that a slow node weighs no less for a gap in its series.
      # The pair shares one rule, so that its halves always come from the same scrapes.
      - record: instance_run:mfud_flops:per_reported_second
        expr: |
          sum without (rank) (
            (
              label_replace(rate(mfud_model_flops_total[5m]), "kind", "model", "", "")
              or label_replace(rate(mfud_peak_flops_total[5m]), "kind", "peak", "", "")
            )
            / ignoring (kind) group_left () instance_rank:mfud_reported_seconds:rate5m
          )

      - record: instance_run:mfud_model_flops:rate5m
        expr: sum without (rank) (rate(mfud_model_flops_total[5m]))

      - record: instance_run:mfud_tokens:rate5m
        expr: sum without (rank) (rate(mfud_tokens_total[5m]))

      - record: instance_run:mfud_time_seconds:rate5m
        expr: sum without (rank) (rate(mfud_time_seconds_total[5m]))

      - record: instance_run:mfud_pauses_in_steps:info
        expr: mfud_goodput_unavailable{reason="pauses_in_steps"}

      - record: instance_run:mfud_steps:rate5m
        expr: sum without (rank) (rate(mfud_steps_total[5m]))

      # Synchronous ranks share one step time. These two parts of it are a rank's own.
      - record: instance_rank:mfud_own_seconds_per_step:rate5m
        expr: |
          (
            label_replace(rate(mfud_forward_seconds_total[5m]), "part", "forward", "", "")
            or label_replace(rate(mfud_data_wait_seconds_total[5m]), "part", "data_wait", "", "")
          )
          / ignoring (part) group_left () (rate(mfud_steps_total[5m]) > 0)
          * ignoring (part, device, uuid, stage) group_left (stage) mfud_rank_info

      # A daemon that goes with its job is not down. Give the others the target label lifetime="node".
      - record: instance_run:mfud_daemon:down
        expr: |
          (last_over_time(instance_run:mfud_connected_ranks:count[1h]) > 0 and on (namespace, instance) up == 0)
          or on (namespace, instance) up{job="mfud", lifetime="node"} == 0

      - record: instance_run:mfud_last_heard:time
        expr: timestamp(mfud_world_size) and instance_run:mfud_connected_ranks:count > 0

      - record: instance_rank:mfud_first_failure:time
        expr: |
          last_over_time(mfud_first_failure_time_seconds[5m])
          and ignoring (exception, state) instance_rank:mfud_rank_state:current{state="lost"}

      # Device time is booked as the growth of each total since the last evaluation, so that sum_over_time() is exact.
      # increase() would miss a run's first scrape and guess at its last. These three rules need this order.
      - record: instance_run:mfud_device_seconds:latest
        expr: last_over_time(mfud_run_device_seconds[5m])

      # Totals whose sum has fallen began anew. Those not seen for an hour count only if their run is younger than that.
      - record: run_share:mfud_device_seconds:growth
        expr: |
          sum by (namespace, team, run, share) (
            (
              instance_run:mfud_device_seconds:latest - last_over_time(instance_run:mfud_device_seconds:booked[1h])
              and ignoring (share)
              sum without (share) (instance_run:mfud_device_seconds:latest)
              >= 0.999 * sum without (share) (last_over_time(instance_run:mfud_device_seconds:booked[1h]))
            )
            or (
              instance_run:mfud_device_seconds:latest
              and ignoring (share)
              sum without (share) (instance_run:mfud_device_seconds:latest)
              < 3600 * last_over_time(instance_run:mfud_rank_devices:sum[5m])
            )
          )

      - record: instance_run:mfud_device_seconds:booked
        expr: instance_run:mfud_device_seconds:latest

      # The run that is on a device, or lately was: a fault often ends the job.
      - record: instance_device:mfud_owner:info
        expr: |
          group by (namespace, instance, device, run) (mfud_rank_info{device!=""})
          or on (namespace, instance, device)
          group by (namespace, instance, device, run) (last_over_time(mfud_rank_info{device!=""}[15m]))

      # The power cap is left out: a well-fed GPU runs at it.
      - record: instance_device:mfud_throttled:avg5m
        expr: avg_over_time(mfud_device_throttled{reason=~"sw_thermal|hw_thermal|hw_slowdown|power_brake"}[5m]) > 0.2

      - record: instance_device:mfud_fault:seen
        expr: |
          label_replace(max without (reason) (instance_device:mfud_throttled:avg5m), "fault", "throttled", "", "")
          or label_replace(increase(mfud_device_xid_events_total[15m]) > 0, "fault", "xid", "", "")
          or label_replace(1 - max_over_time(mfud_device_up[1m]) > 0, "fault", "lost", "", "")
          or label_replace(
            sum without (kind) (increase(mfud_device_ecc_errors_total{kind="uncorrected"}[15m])) > 0
            or sum without (kind, memory) (increase(mfud_neuron_ecc_errors_total{kind="uncorrected"}[15m])) > 0,
            "fault", "ecc", "", ""
          )

      - record: instance_device:mfud_utilization:avg1m
        expr: avg_over_time(mfud_device_utilization_ratio{uuid!=""}[1m]) and mfud_device_utilization_ratio

      # A rank that names no device, or only the first of several, may be on any that its daemon sees.
      - record: instance_device:mfud_claimed:info
        expr: |
          mfud_device_up and on (namespace, instance, device) (
            mfud_rank_info and on (namespace, instance, run) instance_run:mfud_connected_ranks:count > 0
          )
          or mfud_device_up and on (namespace, instance) (
            (mfud_rank_info{device=""} or mfud_rank_devices > 1)
            and on (namespace, instance, run) instance_run:mfud_connected_ranks:count > 0
          )

  # These read the series above and a few gauges of each run, never the counters of ranks.
  - name: mfud.runs.rules
    interval: 30s
    rules:
      # A rank that has moved is `lost` on its old node for a while, so the liveliest state wins.
      # The last line remembers finished ranks for as long as the run is seen: one rank may go on saving long after.
      - record: run_rank:mfud_rank_state:current
        expr: |
          instance_rank:mfud_rank_state:current{state=~"training|paused"}
          or on (namespace, run, rank) instance_rank:mfud_rank_state:current{state="stalled"}
          or on (namespace, run, rank) instance_rank:mfud_rank_state:current{state="finished"}
          or on (namespace, run, rank) instance_rank:mfud_rank_state:current{state="lost"}
          or on (namespace, run, rank) (
            run_rank:mfud_rank_state:current{state="finished"} and on (namespace, run) mfud_world_size
          )

      - record: run:mfud_ranks:count
        expr: count by (namespace, run, state) (group by (namespace, run, state, rank) (run_rank:mfud_rank_state:current))

      - record: run:mfud_connected_ranks:count
        expr: sum by (namespace, run) (run:mfud_ranks:count{state=~"training|paused|stalled"})

      # After an elastic restart, a node that was left out still has the old size.
      - record: run:mfud_world_size:max
        expr: |
          max by (namespace, run) (
            mfud_world_size and on (namespace, instance, run) instance_run:mfud_connected_ranks:count > 0
          )
          or max by (namespace, run) (mfud_world_size)

      - record: run:mfud_coverage:ratio
        expr: |
          clamp_max(sum by (namespace, run) (run:mfud_ranks:count{state!="lost"}) / run:mfud_world_size:max, 1)
          or 0 * run:mfud_world_size:max

      # The mean rank times the world size: a rank that is unseen, or seen on two nodes, does not change the job's size.
      - record: run:mfud_devices:sum
        expr: |
          sum by (namespace, run) (instance_run:mfud_rank_devices:sum)
          / sum by (namespace, run) (instance_run:mfud_ranks:count)
          * run:mfud_world_size:max

      - record: run:mfud_peak_flops_per_second:sum
        expr: |
          sum by (namespace, run) (instance_run:mfud_rank_peak_flops_per_second:sum)
          / sum by (namespace, run) (instance_run:mfud_ranks:count)
          * run:mfud_world_size:max

      # Withheld while ranks are missing, or too new to have a rate: losing a slow node would otherwise raise it.
      - record: run:mfud_mfu:ratio_rate5m
        expr: |
          sum by (namespace, run) (instance_run:mfud_flops:per_reported_second{kind="model"})
          / (sum by (namespace, run) (instance_run:mfud_flops:per_reported_second{kind="peak"}) > 0)
          and run:mfud_coverage:ratio == 1
          unless on (namespace, run) (
            run_rank:mfud_rank_state:current{state="training"}
            unless on (namespace, instance, run) instance_rank:mfud_reported_seconds:rate5m
          )

      - record: run:mfud_mfu_baseline:avg
        expr: avg by (namespace, run) (mfud_mfu_baseline_ratio)

      # The rank-seconds in each second, which the wall-clock figures divide by. It is absent where they would be wrong:
      # while the run is younger than the range, trains on with ranks unseen, or has finished.
      - record: run:mfud_wall_clock_ranks:avg5m
        expr: |
          avg_over_time(run:mfud_world_size:max[5m])
          and (run:mfud_world_size:max offset 5m or run:mfud_lost_ranks:count offset 5m)
          and run:mfud_world_size:max
          and on (namespace, run) run:mfud_ranks:count{state!="finished"}
          unless (run:mfud_coverage:ratio < 1 and on (namespace, run) run:mfud_ranks:count{state="training"})

      # Counters stand still in a hang while the wall clock goes on, so this and the next three fall.
      - record: run:mfud_wall_clock_mfu:ratio_rate5m
        expr: |
          sum by (namespace, run) (instance_run:mfud_model_flops:rate5m)
          / avg_over_time(run:mfud_peak_flops_per_second:sum[5m])
          and run:mfud_wall_clock_ranks:avg5m

      - record: run:mfud_tokens:rate5m
        expr: sum by (namespace, run) (instance_run:mfud_tokens:rate5m) and run:mfud_wall_clock_ranks:avg5m

      # Pauses that a log merely leaves out do no harm here, since the wall clock is Prometheus' own.
      - record: run_phase:mfud_time:ratio_rate5m
        expr: |
          sum by (namespace, run, phase) (instance_run:mfud_time_seconds:rate5m)
          / on (namespace, run) group_left () run:mfud_wall_clock_ranks:avg5m
          unless on (namespace, run) instance_run:mfud_pauses_in_steps:info

      # Time arrives a report at a time, so a range can catch a little more than its length.
      - record: run:mfud_goodput:ratio_rate5m
        expr: clamp_max(sum by (namespace, run) (run_phase:mfud_time:ratio_rate5m{phase="train"}), 1)

      - record: run:mfud_lost_devices:rate5m
        expr: run:mfud_devices:sum * clamp_min(1 - run:mfud_wall_clock_mfu:ratio_rate5m, 0)

      - record: run:mfud_breakdown:ratio
        expr: |
          sum by (namespace, run, share, pause) (
            mfud_breakdown_ratio * on (namespace, instance, run) group_left ()
            max by (namespace, instance, run) (instance_run:mfud_rank_peak_flops_per_second:sum)
          )
          / on (namespace, run) group_left () sum by (namespace, run) (
            instance_run:mfud_rank_peak_flops_per_second:sum
            and on (namespace, instance, run) mfud_breakdown_ratio{share="model"}
          )

      - record: run:mfud_step_duration_seconds:rate5m
        expr: |
          (sum by (namespace, run) (instance_run:mfud_time_seconds:rate5m{phase="train"}) > 0)
          / (sum by (namespace, run) (instance_run:mfud_steps:rate5m) > 0)

      # How far a rank is behind the median of its pipeline stage, as a share of the step.
      - record: run_rank:mfud_lag:ratio_rate5m
        expr: |
          (
            instance_rank:mfud_own_seconds_per_step:rate5m
            - on (namespace, run, stage, part) group_left ()
            quantile by (namespace, run, stage, part) (0.5, instance_rank:mfud_own_seconds_per_step:rate5m)
          )
          / on (namespace, run) group_left () run:mfud_step_duration_seconds:rate5m

      - record: run:mfud_slowest_rank_lag:ratio_rate5m
        expr: topk by (namespace, run) (1, run_rank:mfud_lag:ratio_rate5m > 0)

      # The next four tell of an incident. Each reads its own last result, so that it outlasts the job's daemons:
      # until the job is whole again, or for an hour.
      - record: run:mfud_lost_ranks:count
        expr: |
          (
            run:mfud_lost_ranks:count > sum by (namespace, run) (run:mfud_ranks:count{state="lost"})
            or sum by (namespace, run) (run:mfud_ranks:count{state="lost"})
            or run:mfud_lost_ranks:count and on (namespace, run) last_over_time(run:mfud_ranks:count{state="lost"}[1h])
          )
          unless run:mfud_coverage:ratio == 1

      # Nodes that went with their ranks still connected, and when they were last heard.
      - record: run:mfud_silent_node:time
        expr: |
          (last_over_time(instance_run:mfud_last_heard:time[3m]) or run:mfud_silent_node:time)
          and on (namespace, run) (run:mfud_coverage:ratio < 1 or run:mfud_lost_ranks:count)
          unless instance_run:mfud_connected_ranks:count

      # It has no `rank` where a whole node went first.
      - record: run:mfud_first_failure:time
        expr: |
          bottomk by (namespace, run) (
            1, instance_rank:mfud_first_failure:time or run:mfud_silent_node:time or run:mfud_first_failure:time
          )
          and on (namespace, run) run:mfud_lost_ranks:count

      # The first ranks to time out are victims, so the culprit stays as it was once any are lost.
      # A daemon stops naming it before the ranks' new state has come through the other rules, so it is kept until then.
      - record: run:mfud_stall_culprit:info
        expr: |
          run:mfud_stall_culprit:info and on (namespace, run) run:mfud_lost_ranks:count
          or (
            topk by (namespace, run) (1, mfud_stall_culprit)
            or on (namespace, run) topk by (namespace, run) (
              1, mfud_rank_waits_for_peers == 0 and on (namespace, run) mfud_rank_waits_for_peers == 1
            )
            or on (namespace, run) run:mfud_stall_culprit:info and on (namespace, run) (
              run:mfud_ranks:count{state="stalled"}
              or run:mfud_ranks:count{state="lost"} unless on (namespace, run) run:mfud_coverage:ratio == 1
            )
          )
          unless on (namespace, run) (run:mfud_lost_ranks:count or run:mfud_silent_node:time)

      # New nodes learn a new baseline, so the old one is kept here.
      - record: run:mfud_mfu_baseline:interrupted
        expr: last_over_time(run:mfud_mfu_baseline:avg[5m]) and run:mfud_lost_ranks:count

      # Every node sees a slowdown, and those that only wait call it `backward`, `forward` or `unknown`.
      # These are the nodes that know most.
      # A known cause stays until the last node has recovered. `restart` is a job that has come back a tenth slower.
      # Where a daemon saw the fall first, its verdict stands, so that `mfud accept` ends the alert.
      - record: run:mfud_regression:explained
        expr: |
          mfud_regression{cause="padding"}
          or on (namespace, run) mfud_regression{cause="throttling"}
          or on (namespace, run) mfud_regression{cause="data_wait"}
          or on (namespace, run) mfud_regression{cause="straggler"}
          or on (namespace, run) mfud_regression{cause!~"unknown|forward|backward|optimizer|generation|between_steps"}
          or on (namespace, run) mfud_regression{cause!~"unknown|backward|forward|optimizer|generation|between_steps"}
          or on (namespace, run) mfud_regression{cause!~"unknown|backward|forward"}
          or on (namespace, run) mfud_regression{cause="forward"}
          or on (namespace, run) (
            run:mfud_regression:explained{cause!="restart"} and on (namespace, run) mfud_regression
          )
          or on (namespace, run) max by (namespace, run, cause) (mfud_regression)
          or on (namespace, run) label_replace(
            group by (namespace, run) (
              run:mfud_mfu:ratio_rate5m < 0.9 * max_over_time(run:mfud_mfu_baseline:interrupted[6h])
              and run:mfud_mfu_baseline:avg < 0.95 * max_over_time(run:mfud_mfu_baseline:interrupted[6h])
              and run:mfud_connected_ranks:count
              unless on (namespace, run) (
                mfud_regressions_total > 0
                unless on (namespace, run) last_over_time(run:mfud_regression:explained{cause="restart"}[6h])
              )
            ),
            "cause", "restart", "", ""
          )

      - record: run:mfud_regression:mfu_before
        expr: |
          max_over_time(run:mfud_mfu_baseline:interrupted[6h])
          and on (namespace, run) run:mfud_regression:explained{cause="restart"}
          or run:mfud_mfu_baseline:avg and on (namespace, run) run:mfud_regression:explained

      - record: run:mfud_regression:mfu_after
        expr: avg by (namespace, run) (mfud_mfu_ratio) and on (namespace, run) run:mfud_regression:explained

      # 5 lost, 4 stalled, 3 in a regression, 2 paused, 1 training, 0 finished: the highest that any rank has.
      - record: run:mfud_state:code
        expr: |
          0 * run:mfud_lost_ranks:count + 5
          or 4 * group by (namespace, run) (run:mfud_ranks:count{state="stalled"})
          or 3 * group by (namespace, run) (run:mfud_regression:explained)
          or 2 * group by (namespace, run) (run:mfud_ranks:count{state="paused"})
          or group by (namespace, run) (run:mfud_ranks:count{state="training"})
          or 0 * group by (namespace, run) (run:mfud_ranks:count{state="finished"})

      # Every sidecar of a node sees each of its GPUs. A fault is kept once: for the run on that GPU, or for the node.
      - record: run_device:mfud_fault:owned
        expr: |
          instance_device:mfud_fault:seen * on (namespace, instance, device) group_left (run)
          topk by (namespace, instance, device) (1, instance_device:mfud_owner:info)

      - record: run_device:mfud_fault:info
        expr: |
          run_device:mfud_fault:owned
          or on (uuid, fault) max by (node, device, uuid, fault) (instance_device:mfud_fault:seen{node!="", uuid!=""})
          or (
            instance_device:mfud_fault:seen
            unless ignoring (run) run_device:mfud_fault:owned
            unless instance_device:mfud_fault:seen{node!="", uuid!=""}
            unless on (uuid, fault) run_device:mfud_fault:owned{uuid!=""}
          )

      # Faults that came with a crash. MfudRankLost names them, so they stay here until they are too old to page.
      - record: run_device:mfud_fault:fatal
        expr: |
          run_device:mfud_fault:info{fault!="throttled"}
          and on (namespace, run) ALERTS{alertname="MfudRankLost", alertstate="pending"}
          or run_device:mfud_fault:fatal
          and on (namespace, run) last_over_time(ALERTS{alertname="MfudRankLost", alertstate="firing"}[15m])

      # GPUs that no rank is on. A busy one is `untracked`: something runs there that does not report.
      - record: device:mfud_without_rank:info
        expr: |
          group by (node, instance, device, uuid, state) (
            topk by (uuid) (
              1,
              label_replace(instance_device:mfud_utilization:avg1m >= 0.05, "state", "untracked", "", "")
              or label_replace(instance_device:mfud_utilization:avg1m, "state", "idle", "", "")
              unless on (uuid) instance_device:mfud_utilization:avg1m >= 0.05
            )
            unless on (uuid) instance_device:mfud_claimed:info
          )
