{{- if .Values.dashboards.enabled }}
{{- range $path, $_ := .Files.Glob "files/dashboards/*.json" }}
{{- $dashboard := $.Files.Get $path | fromJson }}
{{- range $dashboard.templating.list }}
  {{- if eq .name "price" }}
    {{- $price := toString $.Values.dashboards.price }}
    {{- $_ := set . "query" $price }}
    {{- $_ := set . "current" (dict "text" $price "value" $price) }}
  {{- end }}
{{- end }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $.Release.Name }}-dashboard-{{ base $path | trimSuffix ".json" }}
  namespace: {{ $.Release.Namespace }}
  labels: {{ toJson $.Values.dashboards.labels }}
data:
  mfud-{{ base $path }}: {{ toJson $dashboard | toJson }}
{{- end }}
{{- end }}
