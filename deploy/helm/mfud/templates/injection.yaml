{{- if .Values.injection.enabled }}
{{- $options := .Values.injection }}
{{- $image := required "Name the sidecar's image: --set image=REGISTRY/mfud:TAG" .Values.image }}
{{- $pod := .Files.Get "files/pod.yaml" | fromYaml }}
{{- $api := "" }}
{{- range list "admissionregistration.k8s.io/v1beta1" "admissionregistration.k8s.io/v1" }}
  {{- if $.Capabilities.APIVersions.Has (print . "/MutatingAdmissionPolicy") }}{{ $api = . }}{{ end }}
{{- end }}
{{- if not $api }}
  {{- fail "This cluster has no MutatingAdmissionPolicy. Turn on that feature gate and admissionregistration.k8s.io/v1beta1, or use --set injection.enabled=false and the Kustomize component. For `helm template`, add --api-versions admissionregistration.k8s.io/v1beta1/MutatingAdmissionPolicy." }}
{{- end }}
{{- $isTrainer := printf "(c.?resources.?claims.orValue([]).size() > 0 || c.?resources.?limits.orValue({}).exists(name, amount, string(amount) != '0' && %s.exists(prefix, name.startsWith(prefix))))" (toJson $options.accelerators) }}
apiVersion: {{ $api }}
kind: MutatingAdmissionPolicy
metadata:
  name: {{ .Release.Name }}
spec:
  # With this and a single patch, a pod gets all of the injection or none, and is admitted either way.
  failurePolicy: Ignore
  reinvocationPolicy: IfNeeded
  matchConstraints:
    resourceRules:
      - { apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods] }
    objectSelector:
      matchExpressions:
        - { key: mfud-skip, operator: NotIn, values: [all] }
  matchConditions:
    - name: has-an-accelerator
      expression: >-
        object.spec.containers.exists(c, {{ $isTrainer }})
    # The rest leave a pod alone that the sidecar would make invalid, or keep from starting.
    - name: names-and-port-are-free
      expression: >-
        !object.spec.?volumes.orValue([]).exists(v, v.name == 'mfud')
        && !(object.spec.containers + object.spec.?initContainers.orValue([])).exists(c,
          c.name == 'mfud'
          || c.?volumeMounts.orValue([]).exists(m, m.mountPath == '/run/mfud')
          || c.?ports.orValue([]).exists(p, p.containerPort == 9638))
    - name: no-budget-for-the-whole-pod
      expression: "!has(object.spec.resources)"
    {{- if not $options.hostNetwork }}
    - name: own-network
      expression: "!object.spec.?hostNetwork.orValue(false)"
    {{- end }}
  variables:
    - name: labels
      expression: object.metadata.?labels.orValue({})
    - name: skip
      expression: variables.labels[?'mfud-skip'].orValue('')
    # Positions in `spec.containers`.
    - name: trainers
      expression: >-
        object.spec.containers.transformList(i, c, {{ $isTrainer }}, i)
    - name: resources
      expression: object.spec.containers.map(c, c.?resources.?limits.orValue({}).map(name, name).join(' ')).join(' ')
    - name: nvidia
      expression: variables.resources.contains('nvidia.com/')
    # The outermost workload comes first: a JobSet's pods have a Job's label too. Each LeaderWorkerSet group is a run.
    - name: run
      expression: >-
        (['jobset.sigs.k8s.io/jobset-name', 'training.kubeflow.org/job-name', 'leaderworkerset.sigs.k8s.io/name',
          'volcano.sh/job-name', 'ray.io/cluster', 'batch.kubernetes.io/job-name']
          .filter(key, key in variables.labels).map(key, string(variables.labels[key]))
        + object.metadata.?ownerReferences.orValue([]).map(owner, string(owner.name))
        + [string(object.metadata.?name.orValue(object.metadata.?generateName.orValue('')))])[0]
        + ('leaderworkerset.sigs.k8s.io/group-index' in variables.labels
          ? '-' + variables.labels['leaderworkerset.sigs.k8s.io/group-index'] : '')
    - name: sidecar
      expression: >-
        {{- with $options.neuronImage }}
        variables.resources.contains('aws.amazon.com/neuron')
        && namespaceObject.metadata.?labels[?'pod-security.kubernetes.io/enforce'].orValue('privileged') == 'privileged'
        ? {{ include "mfud.sidecarCel" (dict "files" $.Files "vendor" "neuron" "image" .) }} :
        {{- end }}
        variables.nvidia
        ? {{ include "mfud.sidecarCel" (dict "files" .Files "vendor" "nvidia" "image" $image) }}
        : {{ include "mfud.sidecarCel" (dict "files" .Files "image" $image) }}
  mutations:
    - patchType: JSONPatch
      jsonPatch:
        expression: |
          // A patch cannot add to a list or map that is not there.
          (has(object.metadata.labels) ? [] : [JSONPatch{op: 'add', path: '/metadata/labels', value: {}}])
          + (has(object.spec.volumes) ? [] : [JSONPatch{op: 'add', path: '/spec/volumes', value: []}])
          + (has(object.spec.initContainers) ? [] : [JSONPatch{op: 'add', path: '/spec/initContainers', value: []}])
          + variables.trainers.map(i, !has(object.spec.containers[i].env),
            JSONPatch{op: 'add', path: '/spec/containers/%d/env'.format([i]), value: []})
          + variables.trainers.map(i, !has(object.spec.containers[i].volumeMounts),
            JSONPatch{op: 'add', path: '/spec/containers/%d/volumeMounts'.format([i]), value: []})

          + [
            JSONPatch{op: 'add', path: '/metadata/labels/mfud-sidecar', value: 'enabled'},
            JSONPatch{op: 'add', path: '/spec/volumes/-', value: {{ include "mfud.cel" (first $pod.spec.volumes) }}},
            JSONPatch{op: 'add', path: '/spec/initContainers/-', value: variables.sidecar}
          ]
          + variables.trainers.map(i, JSONPatch{op: 'add', path: '/spec/containers/%d/volumeMounts/-'.format([i]),
            value: {'name': 'mfud', 'mountPath': '/run/mfud'}})

          + variables.trainers.map(i,
            variables.skip != 'run' && !object.spec.containers[i].?env.orValue([]).exists(e, e.name == 'MFUD_RUN'),
            JSONPatch{op: 'add', path: '/spec/containers/%d/env/-'.format([i]), value: {'name': 'MFUD_RUN', 'value': variables.run}})
          {{- if $options.pythonPath }}

          // The last definition wins, and the kubelet fills in $(PYTHONPATH) from an earlier one, or from envFrom.
          + variables.trainers.map(i, variables.skip != 'pythonpath',
            JSONPatch{op: 'add', path: '/spec/containers/%d/env/-'.format([i]), value: {'name': 'PYTHONPATH', 'value':
              has(object.spec.containers[i].envFrom) || object.spec.containers[i].?env.orValue([]).exists(e,
                e.name == 'PYTHONPATH' && (has(e.valueFrom) || e.?value.orValue('') != ''))
              ? '/run/mfud/client:$(PYTHONPATH)' : '/run/mfud/client'}})
          {{- end }}
          {{- if $options.nvidiaNri }}

          + (variables.nvidia && !has(object.metadata.annotations) ? [JSONPatch{op: 'add', path: '/metadata/annotations', value: {}}] : [])
          + (variables.nvidia ? [JSONPatch{op: 'add', path: '/metadata/annotations/nvidia.cdi.k8s.io~1container.mfud',
            value: 'management.nvidia.com/gpu=all'}] : [])
          {{- end }}
---
apiVersion: {{ $api }}
kind: MutatingAdmissionPolicyBinding
metadata:
  name: {{ .Release.Name }}
spec:
  policyName: {{ .Release.Name }}
  matchResources:
    namespaceSelector:
      matchLabels:
        mfud: enabled
{{- end }}
