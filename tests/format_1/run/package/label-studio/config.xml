<View>
  <Image name="image" value="$image" zoom="true" zoomControl="true" />
  <RectangleLabels name="label" toName="image" canRotate="false" strokeWidth="2">
    <Label value="cola_can" background="#d41111" />
    <Label value="lime_can" background="#11d44a" />
    <Label value="water_bottle" background="#8311d4" />
    <Label value="juice_bottle" background="#d4bc11" />
    <Label value="milk_carton" background="#11b4d4" />
    <Label value="cocoa_carton" background="#d4117b" />
  </RectangleLabels>
</View>
