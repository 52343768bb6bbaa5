{{- if .Values.webhook.enabled }}
{{- /* The operator fills in this Secret and the caBundle below, and renews both. */}}
apiVersion: v1
kind: Secret
metadata:
  {{- include "kvcairn.metadata" . | nindent 2 }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  name: {{ include "kvcairn.globalName" . }}
  labels:
    {{- include "kvcairn.labels" . | nindent 4 }}
webhooks:
  {{- /* One of the two is called, which tells the operator whether Pod Security lets a pod have a hostPath. */}}
  {{- range $prefix, $operator := dict "" "NotIn" "confined-" "In" }}
  - name: {{ $prefix }}engines.kvcairn.io
    admissionReviewVersions: [v1]
    sideEffects: None
    failurePolicy: Ignore
    timeoutSeconds: 3
    clientConfig:
      service:
        name: {{ include "kvcairn.name" $ }}
        namespace: {{ $.Release.Namespace | quote }}
        path: /{{ $prefix }}pods
    rules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE], scope: Namespaced}
    objectSelector:
      matchExpressions:
        - {key: kvcairn.io/cache, operator: Exists}
    namespaceSelector:
      matchExpressions:
        - {key: pod-security.kubernetes.io/enforce, operator: {{ $operator }}, values: [baseline, restricted]}
        {{- with $.Values.watchNamespaces }}
        - {key: kubernetes.io/metadata.name, operator: In, values: {{ toJson . }}}
        {{- end }}
  {{- end }}
{{- end }}
