{{- if .Values.monitoring.enabled }}
{{- $options := .Values.monitoring }}
{{- $metadata := dict "name" .Release.Name "namespace" .Release.Namespace "labels" $options.labels }}
{{- $team := print "pod_label_" (regexReplaceAll "[^a-zA-Z0-9_]" $options.teamLabel "_") }}
{{- $monitor := .Files.Get "files/podmonitor.yaml" | replace "pod_label_team" $team | fromYaml }}
{{- set $monitor "metadata" $metadata | toYaml | nindent 0 }}
---
{{- $groups := concat (.Files.Get "files/recording.yaml" | fromYaml).groups (.Files.Get "files/alerts.yaml" | fromYaml).groups }}
{{- range $groups }}
  {{- range .rules }}
    {{- $notes := .annotations | default dict }}
    {{- if and $notes.runbook $options.runbookUrl }}
      {{- $_ := set $notes "runbook_url" (replace "docs/runbook.md" $options.runbookUrl $notes.runbook) }}
    {{- end }}
    {{- if and $notes.dashboard $options.grafanaUrl }}
      {{- $_ := set $notes "dashboard_url" (print (trimSuffix "/" $options.grafanaUrl) $notes.dashboard) }}
    {{- end }}
  {{- end }}
{{- end }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
{{ dict "metadata" $metadata "spec" (dict "groups" $groups) | toYaml }}
{{- end }}
