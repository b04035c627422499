# Needs the ConfigMap `watchnext` and the Secrets `watchnext-stores` and `watchnext-keys`:
# see docs/deployment.md.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: watchnext
spec:
  selector:
    matchLabels: &labels {app.kubernetes.io/name: watchnext, app.kubernetes.io/component: service}
  strategy:
    rollingUpdate: {maxUnavailable: 0}
  template:
    metadata:
      labels: *labels
    spec:
      automountServiceAccountToken: false
      # Service links would add WATCHNEXT_PORT and others to the environment.
      enableServiceLinks: false
      terminationGracePeriodSeconds: 45
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector: {matchLabels: *labels}
      containers:
        - name: service
          image: watchnext:0.1.0
          args: [watchnext, serve, --host, 0.0.0.0]
          ports: [{name: http, containerPort: 3000}]
          envFrom:
            - secretRef: {name: watchnext-stores}
            - secretRef: {name: watchnext-keys}
          resources:
            requests: {cpu: "1", memory: 3Gi}
            limits: {memory: 6Gi}
          # No probe asks a store: without one a replica still serves, and a restart would not help.
          startupProbe:
            httpGet: &ready {path: /readyz, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 120
          readinessProbe: {httpGet: *ready, periodSeconds: 5, timeoutSeconds: 5}
          livenessProbe: {httpGet: *ready, timeoutSeconds: 10, failureThreshold: 6}
          lifecycle:
            # Calls keep coming until every node has heard that the pod is leaving.
            preStop: {exec: {command: [sleep, "10"]}}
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
---
apiVersion: v1
kind: Service
metadata:
  name: watchnext
spec:
  selector: {app.kubernetes.io/name: watchnext, app.kubernetes.io/component: service}
  ports: [{name: http, port: 80, targetPort: http}]
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: watchnext
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: watchnext}
  minReplicas: 2
  # Each replica takes about six of PostgreSQL's connections, of which there are 100 by default.
  maxReplicas: 8
  metrics:
    - type: Resource
      resource: {name: cpu, target: {type: Utilization, averageUtilization: 60}}
  behavior:
    # Loading a model keeps a core busy for a while, and calls for no more replicas.
    scaleUp: {stabilizationWindowSeconds: 120}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: watchnext
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: watchnext, app.kubernetes.io/component: service}
