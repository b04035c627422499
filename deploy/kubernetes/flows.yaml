# Ingests, retrains and checks rollouts on the schedule, through the server in stores.prefect.
# Mount exported files at /workspace/data, or give data.events.path a database.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: watchnext-flows
spec:
  replicas: 1
  # A worker that stops pauses the schedules, so the old one must be gone before the new one starts.
  strategy: {type: Recreate}
  selector:
    matchLabels: &labels {app.kubernetes.io/name: watchnext, app.kubernetes.io/component: flows}
  template:
    metadata:
      labels: *labels
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 60
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: flows
          image: watchnext:0.1.0
          args: [watchnext, schedule]
          envFrom:
            - secretRef: {name: watchnext-stores}
          resources:
            requests: {cpu: "2", memory: 8Gi}
            limits: {memory: 16Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: workspace, mountPath: /workspace}
            - {name: settings, mountPath: /workspace/watchnext.yaml, subPath: watchnext.yaml}
            - {name: settings, mountPath: /workspace/mlflow.yaml, subPath: mlflow.yaml}
            - {name: plugins, mountPath: /workspace/plugins}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: workspace, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
        - {name: settings, configMap: {name: watchnext}}
        - {name: plugins, configMap: {name: watchnext-plugins, optional: true}}
