{{/* The sidecar of the Kustomize component as JSON, with the patch of `.vendor` if there is one. */}}
{{- define "mfud.sidecar" -}}
{{- $sidecar := first (.files.Get "files/pod.yaml" | fromYaml).spec.initContainers -}}
{{- with .vendor -}}
  {{- $patch := (first ($.files.Get (printf "files/%s.yaml" .) | fromYaml).patches).patch | fromYaml -}}
  {{- range $key, $value := first $patch.spec.initContainers -}}
    {{- if kindIs "slice" $value -}}
      {{- $value = concat (get $sidecar $key) $value -}}
    {{- else if kindIs "map" $value -}}
      {{- $value = omit $value "$patch" -}}
    {{- end -}}
    {{- $_ := set $sidecar $key $value -}}
  {{- end -}}
{{- end -}}
{{- set $sidecar "image" .image | toJson -}}
{{- end -}}

{{/* A value as a CEL literal. The members of a CEL list or map must have one type, hence `dyn`. */}}
{{- define "mfud.cel" -}}
{{- if kindIs "map" . -}}
  dyn({ {{- range $key, $value := . }}{{ toJson $key }}: {{ include "mfud.cel" $value }}, {{ end -}} })
{{- else if kindIs "slice" . -}}
  dyn([ {{- range . }}{{ include "mfud.cel" . }}, {{ end -}} ])
{{- else -}}
  dyn({{ toJson . }})
{{- end -}}
{{- end -}}

{{- define "mfud.sidecarCel" -}}
{{- include "mfud.cel" (include "mfud.sidecar" . | fromJson) -}}
{{- end -}}
